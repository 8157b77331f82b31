import { number, short } from "../format";
import { clientColour, DISTINCT_CLIENTS, useTheme } from "../theme";
import { grid, valueAxis } from "./axes";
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

/** A point for each client. In a crowd, only the chosen and the harmful have their colours. */
export function Points({ name, titles, points, reach, chosen, onClient }: Props) {
  const theme = useTheme();
  const isCrowd = points.length > 2 * DISTINCT_CLIENTS;
  const standsOut = (point: Point) => !isCrowd || point.isHarmful || point.client === chosen;
  const groups = [points.filter((point) => !standsOut(point)), points.filter(standsOut)];
  const [crowd = [], named = []] = groups;
  const limits = { scale: true, ...(reach ? { min: -reach, max: reach } : { boundaryGap: ["12%", "12%"] }) };
  const at = ({ seriesIndex, dataIndex }: { seriesIndex: number; dataIndex: number }) =>
    groups[seriesIndex]?.[dataIndex] as Point;
  const series = [
    { type: "scatter", symbolSize: 5, color: theme.crowd, progressive: 0, data: crowd.map(({ x, y }) => [x, y]) },
    {
      type: "scatter",
      labelLayout: { hideOverlap: true },
      data: named.map(({ name, client, x, y, isHarmful }) => ({
        value: [x, y],
        symbol: isHarmful ? "diamond" : "circle",
        symbolSize: client === chosen ? 20 : isCrowd ? 11 : 14,
        itemStyle: {
          color: clientColour(client),
          opacity: 1,
          borderColor: theme.ink,
          borderWidth: client === chosen ? 2 : 0,
        },
        label: { show: !isCrowd || client === chosen, position: "top", color: theme.ink, formatter: () => short(name) },
      })),
    },
  ];
  return (
    <Chart
      name={name}
      height={340}
      zoom={["x", "y"]}
      option={{
        grid: grid({ top: 20, right: 36 }),
        xAxis: valueAxis(theme, titles[0], number, limits),
        yAxis: valueAxis(theme, titles[1], number, limits),
        series,
      }}
      tip={(mark) => [at(mark).name, `${titles[0]}: ${number(at(mark).x)}`, `${titles[1]}: ${number(at(mark).y)}`]}
      onMark={(mark) => onClient(at(mark).client)}
      table={() => [["Client", ...titles], ...points.map(({ name, x, y }) => [name, x, y])]}
    />
  );
}
