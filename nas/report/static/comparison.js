// Shapes side by side: their layers, figures, knobs, configs and learning curves.

import { figureCell, tags, ties } from "./cells.js";
import { chart, colors } from "./charts.js";
import { download, empty, fill, h, note, scrolling, section, small } from "./dom.js";
import { commonScale, layerDrawing } from "./drawing.js";
import { aspectRatio, command, count, described, rounded, setting } from "./format.js";
import { furtherNames, gapOf } from "./gap.js";

const LINES = ["#3d7be0", "#9a5fd6", "#d6478d", "#7c8899", "#b08f00"];

export const MOST_PINNED = LINES.length;

function config(trial, search) {
  const { configs } = search;
  const save = () =>
    download(`trial-${trial.id}-config.json`, `${JSON.stringify(configs[trial.id], null, 2)}\n`);
  const attributes = {
    type: "button",
    "data-key": `config ${trial.id}`,
    "aria-label": `Download config of trial ${trial.id}`,
  };
  return [
    h("button", { ...attributes, onclick: save }, "Download config"),
    small(
      trial.stock
        ? `Loads in transformers as ${configs[trial.id].model_type}. For a whole model folder:`
        : "Custom code: this config also needs its modelling file, which comes from",
    ),
    h("code", {}, command("export", search, ["--trial", trial.id, "--to", "model"])),
  ];
}

function sideBySide(trials, search, choice, toggle) {
  const scale = commonScale(trials.map((trial) => trial.shape));
  const metrics = new Set([
    ...search.objectives.map(({ name }) => name),
    ...trials.flatMap((trial) => Object.keys(trial.metrics)),
  ]);
  // A gap's cell holds its further values.
  for (const name of metrics)
    if (trials.some((trial) => gapOf(trial, name))) for (const key of furtherNames(name)) metrics.delete(key);
  const remove = ({ id }) =>
    h(
      "button",
      { type: "button", class: "quiet", "aria-label": `Remove trial ${id}`, onclick: () => toggle(id) },
      "Remove",
    );
  const title = (trial) =>
    h(
      "th",
      { scope: "col" },
      h(
        "div",
        { class: "spread" },
        h("h3", {}, `Trial ${trial.id}`),
        trial !== choice.recommended && remove(trial),
      ),
      h("div", {}, described(trial)),
      tags(trial, choice),
      ties(trial),
    );
  const knobs = (trial) =>
    Object.entries(trial.knobs ?? {}).map(([name, value]) => `${name}=${setting(value)}`);
  const row = (name, cell) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      trials.map((trial) => h("td", {}, cell(trial))),
    );
  const rows = [
    row("Layers", (trial) => layerDrawing(trial.shape, scale)),
    [...metrics].map((name) => row(name, (trial) => figureCell(trial, name, search.summary))),
    row("Parameters", ({ params }) => [
      params.total.toLocaleString("en"),
      small(
        `${count(params.non_embedding)} non-embedding`,
        params.active < params.total && `, ${count(params.active)} active`,
      ),
    ]),
    row("Aspect ratio", (trial) => rounded(aspectRatio(trial.shape), 3)),
    trials.some((trial) => trial.knobs) && row("Knobs", (trial) => small(knobs(trial).join(", ") || "–")),
    row("Config", (trial) => config(trial, search)),
  ];
  const head = h("thead", {}, h("tr", {}, h("td"), trials.map(title)));
  return scrolling(
    "comparison",
    h("table", { class: "comparison", style: `--shapes: ${trials.length}` }, head, h("tbody", {}, rows)),
  );
}

function curveTraces(trials, { curves }, { recommended }) {
  const spare = [...LINES];
  return trials.map((trial) => {
    const name = `Trial ${trial.id}${trial.baseline ? " (baseline)" : ""}${trial.state === "complete" ? "" : ` (${trial.state})`}`;
    const color = trial === recommended ? colors.chosen : trial.baseline ? colors.baseline : spare.shift();
    const points = curves[trial.id];
    return {
      name,
      mode: points.length > 1 ? "lines" : "markers",
      x: points.map(([tokens]) => tokens),
      y: points.map(([, loss]) => loss),
      hoverinfo: "x+y+name",
      line: { color, width: 1.8, dash: trial.state === "complete" ? "solid" : "dot" },
    };
  });
}

/** The steep first tenth of a run would flatten all the differences that come after it. */
function lossRange(traces) {
  const losses = traces.flatMap(({ y }) => y.slice(Math.floor(y.length / 10)));
  const [low, high] = [Math.min(...losses), Math.max(...losses)];
  return low < high ? { range: [low - (high - low) / 20, high + (high - low) / 5] } : {};
}

export function comparisonView(toggle) {
  const shapes = h("div");
  const plot = chart("Learning curves");
  const remarks = note();
  const curves = h(
    "div",
    { id: "curves", class: "card" },
    h("h3", {}, "Learning curves"),
    plot.element,
    remarks,
  );

  function update(search, choice, trials) {
    const hint = "Tick a trial in a table, or click a point in a chart, to show it here.";
    const caption = note(
      `All are drawn to one scale; the third bar is as long as the layer's keys and values. ${hint}`,
    );
    fill(shapes, trials.length ? [sideBySide(trials, search, choice, toggle), caption] : empty(hint));
    const drawn = trials.filter((trial) => search.curves[trial.id]);
    const without = trials.filter((trial) => !drawn.includes(trial)).map((trial) => trial.id);
    fill(
      remarks,
      drawn.length > 0 && "Each is a trial's longest run. Double-click to see its start too. ",
      without.length > 0 && `This page has no learning curve of trial ${without.join(", ")}.`,
    );
    curves.hidden = !trials.length;
    plot.element.hidden = !drawn.length;
    if (!drawn.length) return;
    const traces = () => curveTraces(drawn, search, choice);
    const yaxis = { title: "training loss", ...lossRange(traces()) };
    plot.draw(traces, { xaxis: { title: "tokens" }, yaxis, showlegend: true });
  }
  return { element: section("shapes", "Shapes", h("div", { class: "shapes" }, shapes, curves)), update };
}
