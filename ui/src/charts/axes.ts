/** Axes, legends and margins, so that all charts look alike. */

import { number, short } from "../format";
import type { Theme } from "../theme";
import type { Option } from "./chart";

function axis(theme: Theme, name: string, label: Option, more: Option): Option {
  return {
    name,
    nameLocation: "middle",
    nameGap: 28,
    nameTextStyle: { color: theme.muted },
    axisLine: { lineStyle: { color: theme.crowd }, onZero: false },
    axisTick: { show: false },
    splitLine: { lineStyle: { color: theme.line } },
    ...more,
    axisLabel: { color: theme.muted, hideOverlap: true, ...label, ...(more.axisLabel as Option) },
  };
}

export function valueAxis(theme: Theme, name: string, format: (value: number) => string = number, more: Option = {}) {
  return axis(theme, name, { formatter: (value: number) => format(value) }, { type: "value", ...more });
}

/** Its values are indices into `names`, since two names may be the same. */
export function nameAxis(theme: Theme, name: string, names: string[], more: Option = {}) {
  const formatter = (index: string) => short(names[Number(index)] ?? "");
  return axis(theme, name, { formatter }, { type: "category", data: names.map((_, index) => String(index)), ...more });
}

export function roundAxis(theme: Theme, last: number) {
  return valueAxis(theme, "Round", number, { min: 0, max: last || 1, minInterval: 1, splitLine: { show: false } });
}

export const percentTick = (value: number) => `${number(Number((100 * value).toFixed(2)))}%`;

export function legend(theme: Theme, more: Option = {}): Option {
  const paging = { pageTextStyle: { color: theme.muted }, pageIconColor: theme.ink, pageIconInactiveColor: theme.line };
  const look = { itemWidth: 16, itemHeight: 9, textStyle: { color: theme.ink }, inactiveColor: theme.crowd };
  return { type: "scroll", top: 0, left: 0, formatter: (name: string) => short(name, 24), ...paging, ...look, ...more };
}

export function sideLegend(theme: Theme, more: Option = {}): Option {
  const formatter = (name: string) => short(name);
  return legend(theme, { orient: "vertical", left: undefined, right: 0, selectedMode: false, formatter, ...more });
}

export function grid(more: Option = {}): Option {
  return { left: 56, right: 20, top: 36, bottom: 44, outerBoundsContain: "all", ...more };
}

/** A series that draws only a line at one value of an axis. */
export function rule(theme: Theme, position: { xAxis: number } | { yAxis: number }): Option {
  const markLine = { silent: true, symbol: "none", label: { show: false }, lineStyle: { color: theme.muted } };
  return { type: "line", data: [], markLine: { ...markLine, precision: 8, data: [position] } };
}
