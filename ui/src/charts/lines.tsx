import { isNumber, number } from "../format";
import { useTheme } from "../theme";
import { grid, legend, roundAxis, rule, valueAxis } from "./axes";
import { Chart } from "./chart";

export interface Line {
  name: string;
  colour: string;
  dash?: "dashed" | "dotted";
  symbol?: string;
  points: [number, number | null | undefined][];
}

interface Props {
  name: string;
  title: string;
  lines: Line[];
  format?: (value: number) => string;
  /** The x-axis's title and format, if it is not rounds. */
  along?: [string, (value: number) => string];
  lastRound?: number;
  round?: number;
  onRound?: (round: number) => void;
}

export function Lines({ name, title, format = number, along, lastRound = 1, round, onRound, ...more }: Props) {
  const theme = useTheme();
  const lines = more.lines
    .map((line) => ({ ...line, points: line.points.filter(([, value]) => isNumber(value)) }))
    .filter((line) => line.points.length);
  const [foot, formatFoot] = along ?? ["Round", number];
  const series = lines.map(({ name, colour, dash, symbol = "circle", points }, index) => ({
    z: 20 - index,
    ...{ type: "line", name, data: points, color: colour, symbol, symbolSize: points.length > 40 ? 3 : 7 },
    lineStyle: { type: dash ?? "solid", width: 2 },
  }));
  return (
    <Chart
      name={name}
      zoom={["x"]}
      option={{
        grid: grid({ top: lines.length > 3 ? 54 : 36 }),
        legend: legend(theme, { type: lines.length > 6 ? "scroll" : "plain" }),
        xAxis: along ? valueAxis(theme, ...along, { splitLine: { show: false } }) : roundAxis(theme, lastRound),
        yAxis: valueAxis(theme, title, format, { scale: true }),
        series: [...series, ...(round === undefined ? [] : [rule(theme, { xAxis: round })])],
      }}
      tip={({ seriesName = "", value: [x = 0, y = 0] }) => [seriesName, `${foot} ${formatFoot(x)}: ${format(y)}`]}
      onPlotClick={(x) => onRound?.(Math.round(x))}
      table={() => [
        ["Line", foot, title],
        ...lines.flatMap(({ name, points }) => points.map((point) => [name, ...point])),
      ]}
    />
  );
}
