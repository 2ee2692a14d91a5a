// What the whole search shows, whatever the controls: depth and aspect ratio, the knobs, and convergence.

import { ASPECT_RATIO, DEPTH, along, chart, colors, scatter, trialHover } from "./charts.js";
import { empty, fill, h, note, section, table } from "./dom.js";
import { duration, percent, plural } from "./format.js";

function drawTrend(plot, x, y, { comparable, objectives }) {
  const points = scatter(x, y, trialHover(objectives));
  const traces = () => [
    points(
      "Others",
      comparable.filter((trial) => !trial.on_front),
      colors.other,
    ),
    points(
      "Front",
      comparable.filter((trial) => trial.on_front),
      colors.front,
      { size: 8 },
    ),
    points(
      "Baseline",
      comparable.filter((trial) => trial.baseline),
      colors.baseline,
      { symbol: "diamond-open", size: 14, line: { width: 2 } },
    ),
  ];
  plot.draw(traces, { xaxis: along(x, comparable), yaxis: along(y, comparable), showlegend: false });
}

function importanceTable({ importance, objectives }) {
  const shares = objectives.map(({ name }) => new Map(Object.entries(importance[name] ?? {})));
  const most = (knob) => Math.max(...shares.map((share) => share.get(knob) ?? 0));
  const knobs = [...new Set(shares.flatMap((share) => [...share.keys()]))].sort((a, b) => most(b) - most(a));
  if (!knobs.length) return empty("This needs at least 6 complete trials, and knobs that varied among them.");
  const bar = (share) =>
    share === undefined
      ? "–"
      : h("div", { class: "share", style: `--share: ${percent(share, 1)}` }, percent(share));
  const columns = objectives.map(({ name }, i) => ({
    title: name,
    cell: (knob) => bar(shares[i].get(knob)),
  }));
  return [
    table("importance", [{ title: "Knob", cell: (knob) => knob }, ...columns], knobs),
    note(
      "The share of the variance among complete trials that a knob explains by itself (adjusted R²). Knobs that move together share the credit, so a column can exceed 100%.",
    ),
  ];
}

function drawHypervolume(plot, steps) {
  const last = steps.at(-1).seconds;
  const [unit, size] = last < 300 ? ["seconds", 1] : last < 3 * 3600 ? ["minutes", 60] : ["hours", 3600];
  const trace = () => ({
    mode: "lines+markers",
    x: steps.map(({ seconds }) => seconds / size),
    y: steps.map(({ share }) => share),
    hovertext: steps.map(
      ({ share, trials, seconds }) =>
        `${percent(share, 1)} after ${plural(trials, "trial")}, ${duration(seconds)}`,
    ),
    hoverinfo: "text",
    line: { shape: "hv", color: colors.front },
    marker: { size: 5 },
  });
  plot.draw(() => [trace()], {
    xaxis: { title: `${unit} since the search was created`, rangemode: "tozero" },
    yaxis: { title: "share of the latest hypervolume", tickformat: ".0%", range: [0, 1.05] },
  });
}

export function trendsView(objectives, toggle) {
  const panels = [DEPTH, ASPECT_RATIO].flatMap((x) =>
    objectives.map(({ name }, index) => ({ x, index, plot: chart(`${name} against ${x.title}`, toggle) })),
  );
  const key = (kind, text) => h("span", { class: `key ${kind}` }, text);
  const columns = objectives.length === 3 || objectives.length > 4 ? 3 : 2;
  const grid = h(
    "div",
    { class: "card" },
    h("h3", {}, "Objectives against depth and aspect ratio"),
    h(
      "div",
      { class: "panels", style: `--columns: ${columns}` },
      panels.map(({ plot }) => plot.element),
    ),
    note(
      key("front", "the search's front"),
      key("", "other complete trials"),
      key("baseline", "baseline"),
      "Trials that were stopped early are left out.",
    ),
  );
  const knobs = h("div");
  const growth = chart("Hypervolume over time");
  const noGrowth = empty("There is no front to measure.");
  const lower = h(
    "div",
    { class: "halves" },
    h("div", { id: "importance", class: "card" }, h("h3", {}, "Which knobs matter"), knobs),
    h(
      "div",
      { id: "hypervolume", class: "card" },
      h("h3", {}, "Hypervolume over time"),
      growth.element,
      noGrowth,
      note("If it is still rising at the end, more trials are likely to improve the front."),
    ),
  );

  function update(search) {
    grid.hidden = !search.comparable.length;
    if (!grid.hidden) for (const { x, index, plot } of panels) drawTrend(plot, x, search.axes[index], search);
    fill(knobs, importanceTable(search));
    noGrowth.hidden = search.hypervolume.length > 0;
    growth.element.hidden = !noGrowth.hidden;
    if (noGrowth.hidden) drawHypervolume(growth, search.hypervolume);
  }
  return { element: section("trends", "Trends", grid, lower), update };
}
