// All that touches Plotly: one look for every chart, and text that stays text.

import { h } from "./dom.js";
import { aspectRatio, described, multiple } from "./format.js";
import { figureOf, gapOf } from "./gap.js";

export const COLORS = {
  ink: "#1c2430",
  grid: "#e9ecf1",
  other: "#9aa4b2",
  front: "#2563c9",
  baseline: "#c2570c",
  chosen: "#0b7a55",
};

const CONFIG = {
  displaylogo: false,
  modeBarButtons: [["toImage", "autoScale2d"]],
  doubleClick: "autosize",
  toImageButtonOptions: { scale: 2 },
  showTips: false,
};

/** Plotly reads tags and entities in any label. Its templates, which read `%{…}` too, are never used. */
export const plain = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** An axis turns a trial into a number: `of` is in `unit`, which is `size` times the metric's own. */
export function objectiveAxis({ name, goal, unit: own }, trials) {
  const largest = Math.max(0, ...trials.map((trial) => Math.abs(trial.metrics[name]?.value ?? 0)));
  const [unit, size] = multiple(largest, own);
  const gap = trials.some((trial) => gapOf(trial, name));
  const title = gap ? `${name} (% above baseline)` : unit ? `${name} (${unit})` : name;
  return { name, goal, unit, size, title, gap, of: (trial) => trial.metrics[name].value / size };
}

export const DEPTH = { title: "depth (layers)", whole: true, of: (trial) => trial.shape.layers.length };
export const ASPECT_RATIO = {
  title: "aspect ratio (width / depth)",
  log: true,
  of: (trial) => aspectRatio(trial.shape),
};
export const PARAMETERS = { title: "parameters", of: (trial) => trial.params.total };

/** The layout of an axis along which these trials lie. */
export function along(axis, trials) {
  const values = trials.map(axis.of);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const ticks = axis.whole && high - low < 8 ? { dtick: 1 } : {};
  const scale =
    axis.log && high / low > 8
      ? { type: "log", dtick: "D2", minorloglabels: "complete" }
      : { type: "linear" };
  const baseline = axis.gap ? { zeroline: true, zerolinecolor: `${COLORS.baseline}88` } : {};
  return { title: axis.title, ...ticks, ...scale, ...baseline };
}

function errorBars(trials, { name, size }, color) {
  if (name === undefined) return { visible: false };
  const estimates = trials.map((trial) => trial.metrics[name]);
  return {
    array: estimates.map(({ value, high }) => ((high ?? value) - value) / size),
    arrayminus: estimates.map(({ value, low }) => (value - (low ?? value)) / size),
    color: `${color}55`,
    thickness: 1.2,
    width: 0,
  };
}

function hoverText(trial, objectives) {
  const figures = objectives
    .filter(({ name }) => trial.metrics[name])
    .map(({ name }) => `${name}: ${figureOf(trial, name)} (${trial.metrics[name].source})`);
  const lines = [described(trial), ...figures, ...(trial.stock ? [] : ["custom code"])];
  return [`<b>Trial ${trial.id}</b>`, ...lines.map(plain)].join("<br>");
}

/** A function that makes traces of trials on these axes, with error bars. */
export function scatter(x, y, objectives) {
  return (name, trials, color, marker = {}) => ({
    name,
    mode: "markers",
    x: trials.map(x.of),
    y: trials.map(y.of),
    error_x: errorBars(trials, x, color),
    error_y: errorBars(trials, y, color),
    customdata: trials.map((trial) => trial.id),
    hovertext: trials.map((trial) => hoverText(trial, objectives)),
    hoverinfo: "text",
    marker: { color, size: 7, ...marker },
  });
}

const styled = ({ title, ...rest }) => ({
  title: { text: plain(title), standoff: 8 },
  automargin: true,
  zeroline: false,
  gridcolor: COLORS.grid,
  linecolor: COLORS.other,
  ...rest,
});

/** `picked` is called with the id of a trial that is clicked. */
export function chart(label, picked = null) {
  const element = h("div", { class: "chart", role: "group", "aria-label": label });
  new ResizeObserver(() => {
    if (element.data && element.clientWidth) Plotly.Plots.resize(element);
  }).observe(element);

  function draw(traces, { xaxis, yaxis, ...rest }) {
    const first = !element.data;
    const layout = {
      font: { family: getComputedStyle(element).fontFamily, size: 12, color: COLORS.ink },
      margin: { l: 56, r: 12, t: 16, b: 44 },
      legend: { orientation: "h", x: 0, yref: "container", y: 1, yanchor: "top" },
      hovermode: "closest",
      hoverlabel: { bgcolor: "white", bordercolor: COLORS.other, font: { color: COLORS.ink }, align: "left" },
      uirevision: xaxis.title + yaxis.title, // a zoom outlives new results, but not a change of axes
      xaxis: styled(xaxis),
      yaxis: styled(yaxis),
      ...rest,
    };
    Plotly.react(
      element,
      traces.filter((trace) => trace.x.length),
      layout,
      CONFIG,
    );
    if (first && picked) element.on("plotly_click", ({ points }) => picked(points[0].customdata));
  }
  return { element, draw };
}

// Plotly cannot redraw for the paper's width in time. With a viewBox, the print styles can scale its pictures.
function scalable(wanted) {
  for (const picture of document.querySelectorAll(".chart .main-svg")) {
    if (wanted)
      picture.setAttribute(
        "viewBox",
        `0 0 ${picture.getAttribute("width")} ${picture.getAttribute("height")}`,
      );
    else picture.removeAttribute("viewBox");
  }
}
addEventListener("beforeprint", () => scalable(true));
addEventListener("afterprint", () => scalable(false));
