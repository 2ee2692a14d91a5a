// A predicted front, as `nas advise` gives it, with known models beside it.

import { along, chart, colors, objectiveAxis, placedLabels, ring, scatter } from "./charts.js";
import { fill, h, note, small, table, tag } from "./dom.js";
import { count, described, figure } from "./format.js";
import { formatGap } from "./gap.js";

const MOST_ROWS = 12;

const figureOf = (estimate) => (estimate.unit === "%" ? formatGap : figure)(estimate);
const same = (one, other) => JSON.stringify(one?.shape) === JSON.stringify(other?.shape);

function traces({ front, baseline, known, recommended, conditions }, x, y, plot) {
  const hover = (row) => [described(row), ...[y, x].map(({ name }) => `${name}: ${figureOf(row.metrics[name])}`)];
  // Predicted times err together, so bars on them would hide how well they compare.
  const across = { ...x, name: undefined };
  const points = scatter(across, y, hover);
  const named = [...(baseline ? [{ ...baseline, name: conditions.baseline }] : []), ...known];
  const labels = placedLabels(plot, [across, y], [...front, ...named], named, (row) => row.name);
  return [
    points("Front", front, colors.front, { size: 9 }),
    { ...points("Known models", known, colors.other, { symbol: "square", size: 9 }), ...labels(known) },
    ...(baseline
      ? [{ ...points("Baseline", [named[0]], colors.baseline, { symbol: "diamond", size: 12 }), ...labels([named[0]]) }]
      : []),
    ring(points, "Recommended", [recommended], colors.chosen, "circle-open"),
  ];
}

function rowsTable({ front, baseline, known, recommended, objectives }) {
  const step = Math.ceil(front.length / MOST_ROWS);
  const listed = front.filter((row, i) => (i % step === 0 || same(row, recommended)) && !row.baseline);
  const rows = [...listed, ...(baseline ? [baseline] : []), ...known];
  const remarks = (row) => [
    same(row, recommended) && tag("recommended", "chosen"),
    row.baseline && tag("baseline", "baseline"),
    row.name && tag("known model"),
    !row.serving.fits && tag("does not fit", "caution"),
  ];
  const columns = [
    { title: "Layers × width", kind: "shape", cell: (row) => [described(row), small(`${count(row.params.total)} parameters`)] },
    ...objectives.map(({ name }) => ({
      title: [name, small(recommended.metrics[name].source)],
      label: name,
      kind: "number unbroken",
      cell: (row) => figureOf(row.metrics[name]),
    })),
    { title: "Notes", kind: "notes", cell: (row) => h("span", { class: "tags" }, remarks(row)) },
  ];
  rows.sort((a, b) => a.metrics[objectives[0].name].value - b.metrics[objectives[0].name].value);
  return [
    table("prediction", columns, rows, (row) => (same(row, recommended) ? "chosen" : null)),
    step > 1 && small(`${listed.length} of the front's ${front.length} shapes are listed, spread evenly.`),
  ];
}

export function predictionView() {
  const plot = chart("Predicted front");
  const [verdict, rest] = [h("div", { id: "recommendation", class: "card chosen" }), h("div")];
  const element = h("div", { class: "stack" }, verdict, h("div", { class: "card picture" }, plot.element), rest);

  function show(advice) {
    const { recommended, conditions, objectives } = advice;
    const all = [...advice.front, ...advice.known, ...(advice.baseline ? [advice.baseline] : [])];
    const [y, x] = objectives.map((objective) => objectiveAxis(objective, all));
    const against = conditions.baseline ?? "the best shape";
    const title = recommended.baseline ? "the baseline" : described(recommended);
    fill(verdict, h("div", { class: "verdict" }, h("h3", { role: "status" }, `Recommended: ${title}`), h("p", {}, advice.reason)));
    plot.draw(() => traces(advice, x, y, plot), {
      xaxis: along(x, all),
      yaxis: along({ ...y, gap: true, title: `loss (% above ${against})` }, all),
      showlegend: true,
    });
    const unsettled = advice.unsettled.length > 0 && `Only a search can settle ${advice.unsettled.join(" and ")}.`;
    const notices = [...advice.warnings, unsettled].filter(Boolean).map((text) => h("li", {}, text));
    fill(
      rest,
      rowsTable(advice),
      note(
        `The loss is in % above that of ${against}, if all were trained alike for ${count(conditions.tokens)} tokens. `,
        "For a known model it is that of its shape, not of its published weights. Brackets, ± and bars are 90% intervals.",
      ),
      notices.length > 0 && h("ul", { class: "notices" }, notices),
    );
  }
  return { element, show };
}
