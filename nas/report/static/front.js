// The recommendation, the chart of the front, and its members.

import { asked, remember } from "./address.js";
import { change, provenance, tags, ties } from "./cells.js";
import {
  ASPECT_RATIO,
  DEPTH,
  PARAMETERS,
  along,
  chart,
  colors,
  placedLabels,
  plain,
  ring,
  scatter,
  trialHover,
} from "./charts.js";
import { empty, fill, h, note, section, small } from "./dom.js";
import { count, described, plural } from "./format.js";
import { figureOf, gapOf } from "./gap.js";
import { trialTable } from "./trials.js";

const MOST_LABELS = 25;
const MOST_ROWS = 60;

function recommendation(search, choice) {
  const { recommended: trial, bestStock } = choice;
  if (!trial) return h("p", { class: "no-match" }, choice.reason);
  const tile = ({ name }) =>
    h(
      "div",
      { title: provenance(trial.metrics[name]) },
      small(`${name} · ${trial.metrics[name].source}`),
      h("strong", {}, figureOf(trial, name)),
      small(change(trial, name, " vs baseline")),
    );
  const fallback = bestStock ? `The best stock shape is trial ${bestStock.id}.` : "No stock shape qualifies.";
  return [
    h(
      "div",
      { class: "verdict" },
      h(
        "div",
        { class: "inline" },
        h("h3", { role: "status" }, `Recommended: trial ${trial.id}`),
        tags(trial, { ...choice, recommended: null, bestStock: null }),
      ),
      h("div", {}, `${described(trial)}; ${count(trial.params.total)} parameters`),
      h("p", { id: "reason" }, choice.reason),
      h("div", { class: "inline" }, ties(trial), !trial.stock && small(fallback)),
    ),
    h("div", { class: "figures" }, search.objectives.map(tile)),
  ];
}

function commandLine() {
  const code = h("code");
  const button = h("button", { type: "button", onclick: copy }, "Copy");
  async function copy() {
    getSelection().selectAllChildren(code); // all that is possible where the clipboard is refused
    button.textContent = await (navigator.clipboard?.writeText(code.textContent) ?? Promise.reject()).then(
      () => "Copied",
      () => "Selected",
    );
  }
  function show(text) {
    if (text !== code.textContent) [code.textContent, button.textContent] = [text, "Copy"];
  }
  return { element: h("div", { id: "command" }, code, button), show };
}

function traces(search, choice, [x, y, shade], plot) {
  const points = scatter(x, y, trialHover(search.objectives));
  const [allowed, front] = [new Set(choice.allowed), new Set(choice.front)];
  const behind = choice.allowed.filter((trial) => !front.has(trial));
  const excluded = search.comparable.filter((trial) => !allowed.has(trial));
  const shading = shade && {
    color: choice.front.map(shade.of),
    colorscale: [
      [0, colors.faint],
      [1, colors.strong],
    ],
    colorbar: {
      title: { text: plain(shade.title), side: "right" },
      thickness: 10,
      len: 0.7,
      outlinewidth: 0,
    },
  };
  const marked = (trial) => Number(trial.baseline || trial === choice.recommended);
  const labelled = choice.front.toSorted((a, b) => marked(b) - marked(a)).slice(0, MOST_LABELS);
  // The spaces keep a label clear of its point's ring.
  const textOf = (trial) => (marked(trial) ? `\u2002${trial.id}\u2002` : String(trial.id));
  const labels = placedLabels(plot, [x, y], search.comparable, labelled, textOf);
  return [
    points("Outside the limits", excluded, colors.other, { symbol: "circle-open" }),
    points("Dominated", behind, colors.other),
    {
      ...points("Front", choice.front, colors.front, {
        size: 11,
        line: { color: colors.front, width: 1 },
        ...shading,
      }),
      ...labels(choice.front),
    },
    ring(
      points,
      "Baseline",
      search.comparable.filter((trial) => trial.baseline),
      colors.baseline,
      "diamond-open",
    ),
    ring(points, "Recommended", choice.recommended ? [choice.recommended] : [], colors.chosen, "circle-open"),
  ];
}

function limitLines(limits, x, y) {
  const style = { type: "line", line: { color: colors.other, width: 1.5, dash: "dot" } };
  return limits.flatMap(({ name, threshold: bound }) => [
    ...(name === x.name
      ? [{ ...style, x0: bound / x.size, x1: bound / x.size, yref: "paper", y0: 0, y1: 1 }]
      : []),
    ...(name === y.name
      ? [{ ...style, y0: bound / y.size, y1: bound / y.size, xref: "paper", x0: 0, x1: 1 }]
      : []),
  ]);
}

function legend({ objectives, baseline }, { front }) {
  const intervals = objectives
    .map(({ name }) => [name, front[0]?.metrics[name].interval])
    .filter(([, kind]) => kind)
    .map((pair) => pair.join(": "));
  const drifts = objectives
    .map(({ name }) => front[0]?.metrics[name])
    .some((estimate) => estimate?.interval && "reference_value" in estimate.conditions);
  const gaps = objectives
    .filter(({ name }) => front[0] && gapOf(front[0], name))
    .map(
      ({ name }) =>
        `${name} is the loss at full size after ${count(front[0].metrics[name].conditions.tokens)} tokens, in % above the baseline's. ` +
        "Under it are the tokens needed to match the baseline, and what the prior and the proxies say alone. ",
    );
  return note(
    gaps,
    intervals.length > 0 && `${gaps.length ? "Brackets, " : ""}± and error bars are 90% intervals (${intervals.join("; ")}). `,
    baseline?.state === "complete" && "Percentages are against the baseline. ",
    "Two shapes tie when their difference is within its own 90% interval",
    drifts ? ", which leaves drift out, since that moves all timings alike." : ".",
  );
}

/** A long front is thinned evenly, since the table is rebuilt at every step of a slider. */
function memberList(search, choice, compared, toggle) {
  const { front } = choice;
  const step = Math.ceil(front.length / MOST_ROWS);
  const listed = front.filter((trial, i) => i % step === 0 || trial.baseline || compared.includes(trial));
  const baseline = search.comparable.filter((trial) => trial.baseline && !front.includes(trial));
  return [
    h("h3", {}, `${plural(front.length, "shape")} on the front`, baseline.length > 0 && ", and the baseline"),
    step > 1 && small(`${listed.length} of them are listed, spread evenly. Set a limit to see the others.`),
    trialTable("front", [...listed, ...baseline], search, choice, compared, toggle),
    legend(search, choice),
  ];
}

export function frontView(objectives, controls, toggle) {
  const names = [...objectives.map(({ name }) => name), "depth", "aspect ratio", "parameters"];
  const plot = chart("Pareto front", toggle);
  const card = h("div", { id: "recommendation", class: "card" });
  const command = commandLine();
  const nothing = empty("No trial is complete.");
  const members = h("div", { id: "members" });
  let redraw;

  function selector(key, options, usual) {
    const chosen = options.includes(asked().get(key)) ? options.indexOf(asked().get(key)) : usual;
    const items = options.map((name, index) => h("option", { selected: index === chosen }, name));
    function onchange({ target }) {
      remember({ [key]: target.selectedIndex === usual ? null : target.value });
      redraw();
    }
    return h("select", { onchange }, items);
  }
  const selectors = {
    Across: selector("x", names, 1),
    Up: selector("y", names, 0),
    Shade: selector("shade", [...names, "none"], objectives.length > 2 ? 2 : names.length),
  };
  const labelled = Object.entries(selectors).map(([name, select]) => h("label", {}, `${name} `, select));
  const toolbar = h("div", { class: "toolbar" }, labelled, small("Click a point to compare it"));

  function update(search, choice, compared, commandText) {
    fill(card, recommendation(search, choice));
    card.classList.toggle("chosen", Boolean(choice.recommended));
    command.show(commandText);
    fill(members, choice.front.length > 0 && memberList(search, choice, compared, toggle));
    nothing.hidden = search.comparable.length > 0;
    plot.element.hidden = toolbar.hidden = !nothing.hidden;
    redraw = () => {
      const axes = [...search.axes, DEPTH, ASPECT_RATIO, PARAMETERS];
      const [x, y, shade] = Object.values(selectors).map((select) => axes[select.selectedIndex]);
      plot.draw(() => traces(search, choice, [x, y, shade], plot), {
        xaxis: along(x, search.comparable),
        yaxis: along(y, search.comparable),
        shapes: limitLines(choice.limits, x, y),
        showlegend: true,
      });
    };
    if (nothing.hidden) redraw();
  }

  const picture = h("div", { class: "card picture" }, toolbar, plot.element, nothing);
  const element = section(
    "front",
    "Front",
    card,
    h("div", { class: "workbench" }, picture, controls),
    command.element,
    members,
  );
  return { element, update };
}
