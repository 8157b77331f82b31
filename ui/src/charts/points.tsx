import { number, short } from "../format";
import { clientColour, DISTINCT_CLIENTS, useTheme } from "../theme";
import { grid, sideLegend, valueAxis } from "./axes";
import { Chart } from "./chart";

export interface Point {
  name: string;
  client: number;
  x: number;
  y: number;
  isHarmful?: boolean;
}

interface Props {
  name: string;
  titles: [string, string];
  points: Point[];
  /** Both axes run from minus this to plus this. */
  reach?: number;
  chosen?: number;
  onClient: (client: number) => void;
}

/** A point for each client. With many clients, only the chosen and the first few harmful have their colours and names. */
export function Points({ name, titles, points, reach, chosen, onClient }: Props) {
  const theme = useTheme();
  const isCrowd = points.length > DISTINCT_CLIENTS;
  const harmful = points.filter((point) => point.isHarmful).slice(0, DISTINCT_CLIENTS - 2);
  const named = points.filter((point) => !isCrowd || point.client === chosen || harmful.includes(point));
  const rest = points.filter((point) => !named.includes(point));
  const groups = [
    rest.filter((point) => !point.isHarmful),
    rest.filter((point) => point.isHarmful),
    ...named.map((point) => [point]),
  ];
  const limits = reach ? { min: -reach, max: reach, interval: reach / 2 } : { scale: true };
  const pointOf = ({ seriesIndex, dataIndex }: { seriesIndex: number; dataIndex: number }) =>
    groups[seriesIndex]?.[dataIndex] as Point;
  const series = groups.map((group, index) => {
    const shape = {
      type: "scatter",
      progressive: 0,
      symbol: group[0]?.isHarmful ? "diamond" : "circle",
      data: group.map(({ x, y }) => [x, y]),
    };
    const point = named[index - 2];
    if (!point) {
      const title = group.length ? `${number(group.length)} ${index ? "harmful" : "others"}` : undefined;
      return {
        ...shape,
        name: title,
        large: true,
        largeThreshold: 100,
        symbolSize: index ? 9 : 5,
        color: index ? theme.ink : theme.crowd,
      };
    }
    const isChosen = point.client === chosen;
    return {
      ...{
        ...shape,
        name: point.name,
        color: clientColour(point.client),
        symbolSize: isChosen ? 20 : 14,
        z: isChosen ? 4 : 3,
      },
      itemStyle: { opacity: 1, borderColor: isChosen ? theme.ink : theme.card, borderWidth: isChosen ? 2 : 1 },
    };
  });
  return (
    <Chart
      name={name}
      height={340}
      zoom={["x", "y"]}
      option={{
        grid: grid({ top: 12, right: 44 + 7 * Math.max(...series.map((each) => short(each.name ?? "").length), 4) }),
        legend: sideLegend(theme, { itemWidth: 10, itemHeight: 10 }),
        xAxis: valueAxis(theme, titles[0], number, limits),
        yAxis: valueAxis(theme, titles[1], number, limits),
        series,
      }}
      tip={(mark) => [
        pointOf(mark).name,
        `${titles[0]}: ${number(pointOf(mark).x)}`,
        `${titles[1]}: ${number(pointOf(mark).y)}`,
      ]}
      onMark={(mark) => onClient(pointOf(mark).client)}
      table={() => [["Client", ...titles], ...points.map(({ name, x, y }) => [name, x, y])]}
    />
  );
}
