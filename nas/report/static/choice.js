// Which trial the controls recommend. It must agree with `nas pick`: see nas/pareto/dominance.py.

import { bestWord, lexically, recommend } from "./recommendation.js";

const MARGIN = 1e-3;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const settled = (value) => Math.round(value * 1e12) / 1e12;
const beats = (ours, theirs) => ours.every((x, i) => x <= theirs[i]) && ours.some((x, i) => x < theirs[i]);

/** The trials that no other beats, in the order of their objectives. Equal ones all stay. */
function undominated(trials, pointOf) {
  const sorted = trials.map((trial) => [trial, pointOf(trial)]).sort(([, a], [, b]) => lexically(a, b));
  const kept = [];
  // In this order, only an earlier point can beat a later one.
  for (const [trial, point] of sorted)
    if (!kept.some(([, other]) => beats(other, point))) kept.push([trial, point]);
  return kept.map(([trial]) => trial);
}

/** The index of the point whose worst weighted shortfall is least, on the scale of `front`. */
function best(points, weights, front) {
  const columns = weights.map((_, i) => front.map((point) => point[i]));
  const low = columns.map((column) => Math.min(...column));
  const span = columns.map((column, i) => Math.max(...column) - low[i]);
  const keys = points.map((point) => {
    const scaled = point.map((value, i) => (value - low[i]) / (span[i] || Math.max(Math.abs(low[i]), 1e-12)));
    const weighted = scaled.map(
      (value, i) => (value + (span[i] ? MARGIN : 0)) * (weights[i] / Math.max(...weights)),
    );
    return [settled(Math.max(...weighted)), settled(sum(weighted)), sum(scaled), scaled[0]];
  });
  return keys.reduce((least, key, i) => (lexically(key, keys[least]) < 0 ? i : least), 0);
}

function byWeights(members, front, { objectives, rule }, weights, pointOf) {
  const used = rule.axes.filter(({ name }) => weights[objectives.findIndex((other) => other.name === name)]);
  if (!used.length) return [null, "Give at least one objective a weight above zero."];
  return [
    members[best(members.map(pointOf), weights, front.map(pointOf))],
    used.length > 1
      ? "By these weights, its worst shortfall from the front's best is the least."
      : `It has the ${bestWord(used[0])} ${used[0].name}.`,
  ];
}

function whyNone({ trials, summary, warnings, reason }, limits) {
  if (!limits) return "Correct the condition that is marked.";
  const distance = (trial) => sum(limits.map((limit) => limit.shortfall(trial)));
  const judged = trials.filter((trial) => trial.eligible && distance(trial) > 0);
  // How far the baseline is from itself says nothing.
  const others = judged.filter((trial) => !(trial.baseline && limits.some((limit) => limit.relative)));
  const [nearest] = (others.length ? others : judged).sort((a, b) => distance(a) - distance(b));
  const wanted = limits.map((limit) => limit.text).join(" and ");
  if (nearest) {
    const misses = limits.filter((limit) => !limit.holds(nearest)).map((limit) => limit.miss(nearest));
    return `No trial meets ${wanted}. The nearest miss is trial ${nearest.id}: ${misses.join(" and ")}.`;
  }
  if (trials.some((trial) => trial.eligible)) return `No trial has the values to judge ${wanted} by.`;
  if (summary.active) return "No trial is on the front yet.";
  return trials.some((trial) => trial.state === "complete") ? `${warnings[0]} ${reason}` : "No trial is on the front.";
}

/** `limits` are null if they cannot be read, and `weights` if the reader has set none. */
export function choose(search, { limits, weights }) {
  const { trials, objectives, rule } = search;
  const pointOf = (trial) =>
    objectives.map(({ name, goal }) => trial.metrics[name].value * (goal === "min" ? 1 : -1));
  const allowed = trials.filter((trial) => trial.eligible && limits?.every((limit) => limit.holds(trial)));
  const front = undominated(allowed, pointOf);
  const stockFront = undominated(
    allowed.filter((trial) => trial.stock),
    pointOf,
  );
  const baseline = rule.matches_baseline ? trials.find((trial) => trial.baseline) : null;
  const among = (members) =>
    weights
      ? byWeights(members, front, search, weights, pointOf)
      : recommend(members, rule.axes, baseline, allowed.includes(baseline));
  const [recommended, reason] = front.length ? among(front) : [null, whyNone(search, limits)];
  const bestStock = recommended && !recommended.stock && stockFront.length ? among(stockFront)[0] : null;
  return { allowed, front, limits: limits ?? [], recommended, reason, bestStock };
}

/** The search's limits and the reader's that lie inside the trial's intervals. */
export function borderline(trial, limits) {
  return [...trial.borderline, ...limits.filter((limit) => limit.isBorderline(trial)).map((limit) => limit.text)];
}
