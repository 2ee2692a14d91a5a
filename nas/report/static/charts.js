// All that touches Plotly: one look for every chart, and text that stays text.

import { h } from "./dom.js";
import { aspectRatio, described, multiple } from "./format.js";
import { figureOf, gapOf } from "./gap.js";

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** The style sheet's colours by name, in the present theme. */
export const colors = new Proxy({}, { get: (_, name) => themed(name) });

const DARK = matchMedia("(prefers-color-scheme: dark)");
// Where a label may go, with its direction from the point, and about how large it is in pixels.
const PLACES = Object.entries({
  "top right": [1, 1],
  "bottom left": [-1, -1],
  "top left": [-1, 1],
  "bottom right": [1, -1],
});
const [LETTER, LINE, POINT] = [7.5, 15, 12];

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
  return { title: axis.title, ...ticks, ...scale, zeroline: Boolean(axis.gap) };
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

/** A function that gives the lines which are shown for a trial under the pointer. */
export const trialHover = (objectives) => (trial) => {
  const figures = objectives
    .filter(({ name }) => trial.metrics[name])
    .map(({ name }) => `${name}: ${figureOf(trial, name)} (${trial.metrics[name].source})`);
  return [`Trial ${trial.id}`, described(trial), ...figures, ...(trial.stock ? [] : ["custom code"])];
};

const hoverText = ([title, ...lines]) => [`<b>${plain(title)}</b>`, ...lines.map(plain)].join("<br>");

/** A function that gives a trace's labels. Of `labelled`, the first have their choice of place, and one that
 * would cover another label or point has none. `all` set the scale.
 */
export function placedLabels(plot, axes, all, labelled, textOf) {
  const sizes = [plot.element.clientWidth - 170, plot.element.clientHeight - 130];
  const scales = axes.map((axis, i) => {
    const scaled = along(axis, all).type === "log" ? Math.log : Number;
    const ends = all.flatMap((row) => {
      const { low, high } = row.metrics[axis.name] ?? {};
      return (low == null ? [axis.of(row)] : [low / axis.size, high / axis.size]).map(scaled);
    });
    const span = Math.max(...ends) - Math.min(...ends) || 1;
    return (row) => (sizes[i] * scaled(axis.of(row))) / span;
  });
  const box = (row, width, height, [dx, dy]) => {
    const [x, y] = scales.map((scale) => scale(row));
    return { row, x: x + (dx * (width + POINT)) / 2, y: y + (dy * (height + POINT)) / 2, width, height };
  };
  const overlap = (a, b) =>
    a.row !== b.row && 2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;
  const [points, taken, places] = [all.map((row) => box(row, POINT, POINT, [0, 0])), [], new Map()];
  for (const row of labelled) {
    const options = PLACES.map(([place, side]) => [place, box(row, LETTER * textOf(row).length, LINE, side)]);
    const free = options.find(([, label]) => ![...taken, ...points].some((other) => overlap(label, other)));
    if (!free) continue;
    places.set(row, free[0]);
    taken.push(free[1]);
  }
  return (rows) => ({
    mode: "markers+text",
    cliponaxis: false,
    text: rows.map((row) => (places.has(row) ? plain(textOf(row)) : "")),
    textposition: rows.map((row) => places.get(row) ?? PLACES[0][0]),
  });
}

/** A trace that marks points which another has drawn. */
export const ring = (points, name, trials, color, symbol) => ({
  ...points(name, trials, color, { symbol, size: 18, line: { width: 2 } }),
  error_x: { visible: false },
  error_y: { visible: false },
});

/** A function that makes traces of trials on these axes, with error bars. */
export function scatter(x, y, hover) {
  return (name, trials, color, marker = {}) => ({
    name,
    mode: "markers",
    x: trials.map(x.of),
    y: trials.map(y.of),
    error_x: errorBars(trials, x, color),
    error_y: errorBars(trials, y, color),
    customdata: trials.map((trial) => trial.id),
    hovertext: trials.map(hover).map(hoverText),
    hoverinfo: "text",
    marker: { color, size: 7, ...marker },
  });
}

const styled = ({ title, ...rest }) => ({
  title: { text: plain(title), standoff: 8 },
  automargin: true,
  zeroline: false,
  zerolinecolor: `${colors.baseline}88`,
  gridcolor: colors.grid,
  linecolor: colors.other,
  ...rest,
});

/** `picked` is called with the id of a trial that is clicked. */
export function chart(label, picked = null) {
  const element = h("div", { class: "chart", role: "group", "aria-label": label });
  let [redraw, drawnWidth] = [null, 0];
  new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== drawnWidth) redraw?.();
    else if (element.data && element.clientWidth) Plotly.Plots.resize(element);
  }).observe(element);
  DARK.addEventListener("change", () => redraw?.());

  /** `traces` is a function, since colours follow the theme, and labels the chart's size. */
  function draw(traces, options) {
    const { xaxis, yaxis, ...rest } = options;
    const first = !element.data;
    [redraw, drawnWidth] = [() => draw(traces, options), element.clientWidth];
    const layout = {
      font: { family: getComputedStyle(element).fontFamily, size: 12, color: colors.ink },
      paper_bgcolor: colors.paper,
      plot_bgcolor: colors.paper,
      margin: { l: 56, r: 12, t: 16, b: 44 },
      legend: { orientation: "h", x: 0, yref: "container", y: 1, yanchor: "top" },
      modebar: { orientation: "v" },
      hovermode: "closest",
      hoverlabel: { bgcolor: colors.paper, bordercolor: colors.other, font: { color: colors.ink }, align: "left" },
      uirevision: xaxis.title + yaxis.title, // a zoom outlives new results, but not a change of axes
      xaxis: styled(xaxis),
      yaxis: styled(yaxis),
      ...rest,
    };
    const drawn = traces().filter((trace) => trace.x.length);
    Plotly.react(element, drawn, layout, CONFIG).then(() => element.clientWidth && Plotly.Plots.resize(element));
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
