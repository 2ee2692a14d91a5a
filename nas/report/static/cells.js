// How a trial's figures and caveats appear, wherever they do.

import { borderline } from "./choice.js";
import { h, small, tag } from "./dom.js";
import { count, percent, quantity, rounded } from "./format.js";
import { figureOf, gapOf, sources, tokensNeeded } from "./gap.js";

const MOST_TIES = 6;

/** The tokens that the figure was taken at, if they are fewer than a complete trial's. */
function cutShort(trial, name, { metrics }) {
  const { tokens } = trial.metrics[name].conditions;
  return tokens < metrics[name.replace(/\.\w+/, "")]?.tokens ? tokens : null;
}

export function change(trial, name, suffix = "") {
  const against = trial.against_baseline[name];
  if (!against) return null;
  const verdict = against.verdict === "tie" ? "a tie" : against.verdict;
  const said = (text) => h("span", { class: against.verdict }, text);
  const gap = gapOf(trial, name);
  if (gap) return [said(`needs ${tokensNeeded(gap)}, ${verdict}`), h("br"), sources(gap)];
  const points = trial.metrics[name].unit === "%" ? " points" : "";
  const amount = against.share == null ? `${rounded(against.change, 3)}${points}` : percent(against.share, 1);
  return said(`${against.change > 0 ? "+" : ""}${amount}${suffix}, ${verdict}`.replace(/^-/, "−"));
}

export function provenance({ source, low, high, interval, n }) {
  const bounds = low == null ? "" : `, 90% interval ${rounded(low)} to ${rounded(high)} (${interval})`;
  return `${source}${n > 1 ? `, ${n} runs` : ""}${bounds}`;
}

/** `usual` is the source that the reader has been told already, by the column's title. */
export function figureCell(trial, name, summary, usual = null) {
  const estimate = trial.metrics[name];
  if (!estimate) return h("span", { class: "muted" }, "–");
  const tokens = cutShort(trial, name, summary);
  if (tokens) {
    const value = quantity(estimate.value, estimate.unit);
    return h("span", { class: "muted" }, value, small(`at ${count(tokens)} tokens: not comparable`));
  }
  const source = estimate.source === usual ? null : estimate.source;
  const against = change(trial, name);
  return [
    h("span", { title: provenance(estimate) }, figureOf(trial, name)),
    small(source, source && against && " · ", against),
  ];
}

export function tags(trial, { recommended, bestStock, limits }) {
  const complete = trial.state === "complete";
  return h(
    "span",
    { class: "tags" },
    trial === recommended && tag("recommended", "chosen"),
    trial.baseline && tag("baseline", "baseline"),
    trial === bestStock && tag("best stock"),
    !complete && tag(trial.state, trial.state),
    !trial.stock && tag("custom code"),
    complete && !trial.eligible && tag("not eligible", "caution"),
    complete && !trial.confirmed && tag("unconfirmed", "caution"),
    complete && borderline(trial, limits).map((limit) => tag(`borderline ${limit}`, "caution")),
  );
}

/** The ties of a gap are left out: they are many, and its interval shows them. */
export function ties(trial) {
  const listed = Object.entries(trial.ties).filter(([name]) => !gapOf(trial, name));
  return listed.map(([name, ids]) => {
    const more = ids.length > MOST_TIES ? ` and ${ids.length - MOST_TIES} more` : "";
    return small(
      `${name} tied with ${ids.length > 1 ? "trials" : "trial"} ${ids
        .toSorted((a, b) => a - b)
        .slice(0, MOST_TIES)
        .join(", ")}${more}`,
    );
  });
}
