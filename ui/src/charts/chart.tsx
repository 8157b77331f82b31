import { BarChart, HeatmapChart, LineChart, LinesChart, ScatterChart } from "echarts/charts";
import {
  DataZoomInsideComponent,
  GridComponent,
  LegendComponent,
  MarkAreaComponent,
  MarkLineComponent,
  PolarComponent,
  TooltipComponent,
  VisualMapContinuousComponent,
} from "echarts/components";
import { type ECElementEvent, type ECharts, init, use } from "echarts/core";
import { LabelLayout } from "echarts/features";
import { CanvasRenderer } from "echarts/renderers";
import { useLayoutEffect, useRef } from "preact/hooks";
import { download, downloadTable, type Table } from "../download";
import { useTheme } from "../theme";

use([BarChart, HeatmapChart, LineChart, LinesChart, ScatterChart, CanvasRenderer, LabelLayout]);
use([DataZoomInsideComponent, GridComponent, LegendComponent, MarkAreaComponent, MarkLineComponent]);
use([PolarComponent, TooltipComponent, VisualMapContinuousComponent]);

export type Option = Record<string, unknown>;
export type Mark = ECElementEvent & { seriesIndex: number; value: number[] };

interface Props {
  /** For screen readers, and for the files that it exports. */
  name: string;
  option: Option;
  table: () => Table;
  height?: number;
  /** The axes that Ctrl and the wheel zoom, and that dragging pans. */
  zoom?: ("x" | "y" | "angle")[];
  /** The lines of a mark's tooltip. */
  tip?: (mark: Mark) => string[];
  onMark?: (mark: Mark) => void;
  /** A click anywhere in the plot, in the axes' units. */
  onPlotClick?: (x: number, y: number) => void;
}

/** ECharts would take a string as HTML, so tooltips are elements that hold text. */
function tipElement(lines: string[]): HTMLElement {
  const box = Object.assign(document.createElement("div"), { className: "tip" });
  box.append(...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })));
  return box;
}

export function Chart(props: Props) {
  const { name, option, table, height = 280, zoom = [], tip } = props;
  const theme = useTheme();
  const container = useRef<HTMLDivElement & { chart?: ECharts }>(null);
  const latest = useRef(props);
  const zoomed = useRef<{ start?: number; end?: number }[]>([]);
  latest.current = props;

  useLayoutEffect(() => {
    const element = container.current;
    if (!element) return;
    const chart = init(element);
    element.chart = chart;
    chart.on("click", (mark) => latest.current.onMark?.(mark as Mark));
    chart.on("datazoom", () => {
      zoomed.current = (chart.getOption().dataZoom as typeof zoomed.current).map(({ start, end }) => ({ start, end }));
    });
    chart.getZr().on("click", ({ offsetX, offsetY }) => {
      if (!latest.current.onPlotClick || !chart.containPixel("grid", [offsetX, offsetY])) return;
      const [x = 0, y = 0] = chart.convertFromPixel({ gridIndex: 0 }, [offsetX, offsetY]);
      latest.current.onPlotClick(x, y);
    });
    chart.getZr().on("dblclick", () => chart.dispatchAction({ type: "dataZoom", start: 0, end: 100 }));
    // The wheel alone scrolls the page.
    element.addEventListener("wheel", (event) => event.ctrlKey || event.stopPropagation(), { capture: true });
    const sizes = new ResizeObserver(() => {
      if (chart.getWidth() !== element.clientWidth || chart.getHeight() !== element.clientHeight) chart.resize();
    });
    sizes.observe(element);
    return () => {
      sizes.disconnect();
      chart.dispose();
    };
  }, []);

  useLayoutEffect(() => {
    const box = { backgroundColor: theme.card, borderColor: theme.line, textStyle: { color: theme.ink } };
    const shared = {
      animation: false,
      backgroundColor: theme.card,
      textStyle: { fontFamily: getComputedStyle(document.body).fontFamily },
      tooltip: { ...box, show: !!tip, confine: true, formatter: (mark: Mark) => tipElement(tip?.(mark) ?? []) },
      dataZoom: zoom.map((axis, index) => ({
        type: "inside",
        [`${axis}AxisIndex`]: 0,
        filterMode: axis === "angle" ? "filter" : "none",
        ...zoomed.current[index],
      })),
    };
    container.current?.chart?.setOption({ ...shared, ...option }, { notMerge: true });
  });

  const savePicture = () =>
    container.current?.chart?.renderToCanvas({ pixelRatio: 2 }).toBlob((blob) => blob && download(`${name}.png`, blob));
  return (
    <figure class="chart">
      <div ref={container} role="img" aria-label={name} style={{ height: `${height}px` }} />
      <figcaption>
        {zoom.length > 0 && <span>Ctrl + wheel zooms, drag pans, double-click resets</span>}
        <button type="button" aria-label={`Save ${name} as an image`} onClick={savePicture}>
          PNG
        </button>
        <button type="button" aria-label={`Save ${name} as CSV`} onClick={() => downloadTable(name, table())}>
          CSV
        </button>
      </figcaption>
    </figure>
  );
}
