import type { Table } from "../download";
import { number, range } from "../format";
import { useTheme } from "../theme";
import { grid, nameAxis } from "./axes";
import { Chart } from "./chart";

interface Props {
  name: string;
  /** Each axis's title and names. */
  rows: [string, string[]];
  columns: [string, string[]];
  value: (row: number, column: number) => number;
  format?: (value: number) => string;
  /** Colour both signs about 0. */
  isSigned?: boolean;
  /** The value of the strongest colour. Default: the largest. */
  most?: number;
  /** Colour by the square root, so that rare cells show beside common ones. */
  isRooted?: boolean;
  /** A row to outline. */
  marked?: number;
  height?: number;
  /** To export, where the map shows only a page of it. */
  table?: () => Table;
  onRow?: (row: number) => void;
}

const MAX_NUMBERED = 10;

export function Heat({ name, rows, columns, value, format = number, isSigned, isRooted, marked, ...more }: Props) {
  const theme = useTheme();
  const cells = range(rows[1].length).flatMap((y) => columns[1].map((_, x) => [x, y, value(y, x)] as const));
  const known = cells.filter(([, , each]) => Number.isFinite(each));
  const most = more.most || known.reduce((top, [, , each]) => Math.max(top, Math.abs(each)), 0) || 1;
  const shade = (each: number) => Math.sign(each) * Math.min(Math.abs(each) / most, 1) ** (isRooted ? 0.5 : 1);
  const isNumbered = columns[1].length <= MAX_NUMBERED && rows[1].length <= 14;
  const longest = Math.max(...columns[1].map((each) => each.length));
  const isCrowded = longest > 2 && columns[1].length * longest > 30;
  const outline = { borderColor: theme.ink, borderWidth: 1.5, color: "transparent" };
  const option = {
    grid: grid({ top: 10, right: 64 }),
    xAxis: nameAxis(theme, ...columns, { axisLabel: { rotate: isCrowded ? 45 : 0 } }),
    yAxis: nameAxis(theme, ...rows, { inverse: true }),
    visualMap: {
      ...{ type: "continuous", seriesIndex: 0, dimension: 3, min: isSigned ? -1 : 0, max: 1, hoverLink: false },
      ...{ right: 0, top: 4, itemWidth: 10, itemHeight: 100, padding: 2, textStyle: { color: theme.muted } },
      text: [format(most), format(isSigned ? -most : 0)],
      inRange: { color: isSigned ? theme.diverging : theme.rising },
    },
    series: {
      type: "heatmap",
      progressive: 0,
      itemStyle: { borderColor: theme.card, borderWidth: columns[1].length > 40 ? 0 : 1 },
      label: { show: isNumbered, fontSize: 10, formatter: ({ value }: { value: number[] }) => format(value[2] ?? 0) },
      labelLayout: { hideOverlap: true },
      data: known.map(([x, y, each]) => ({
        value: [x, y, each, shade(each)],
        ...(isNumbered && { label: { color: Math.abs(shade(each)) > 0.68 ? theme.card : theme.ink } }),
      })),
    },
  };
  const frame = {
    type: "bar",
    silent: true,
    coordinateSystem: "cartesian2d",
    ...{ xAxisIndex: 1, barWidth: "100%", z: 5, itemStyle: outline, data: [[1, marked]] },
  };
  const framed = { xAxis: [option.xAxis, { type: "value", show: false, max: 1 }], series: [option.series, frame] };
  return (
    <Chart
      name={name}
      option={marked === undefined || marked < 0 ? option : { ...option, ...framed }}
      height={more.height ?? 340}
      zoom={columns[1].length > MAX_NUMBERED ? ["x", "y"] : []}
      tip={({ value: [x = 0, y = 0] }) => [
        `${rows[0]}: ${rows[1][y]}`,
        `${columns[0]}: ${columns[1][x]}`,
        format(value(y, x)),
      ]}
      onMark={({ value: [, y = 0] }) => more.onRow?.(y)}
      table={
        more.table ??
        (() => [
          [`${rows[0]} \\ ${columns[0]}`, ...columns[1]],
          ...rows[1].map((row, y) => [row, ...columns[1].map((_, x) => value(y, x))]),
        ])
      }
    />
  );
}
