// Which trial the controls recommend. It must agree with `nas pick`: see nas/pareto/dominance.py.

import { command } from "./format.js";

const MARGIN = 1e-3;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const settled = (value) => Math.round(value * 1e12) / 1e12;
const beats = (ours, theirs) => ours.every((x, i) => x <= theirs[i]) && ours.some((x, i) => x < theirs[i]);

function lexically(ours, theirs) {
  const first = ours.findIndex((value, i) => value !== theirs[i]);
  return first < 0 ? 0 : ours[first] - theirs[first];
}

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

function meets(trial, { name, goal, bound }) {
  const { value } = trial.metrics[name];
  return goal === "min" ? value <= bound : value >= bound;
}

/** `wishes` has `limits`, a weight for each objective, and whether to take only `stock` shapes. */
export function choose({ trials, objectives }, { limits, weights, stock }) {
  const pointOf = (trial) =>
    objectives.map(({ name, goal }) => trial.metrics[name].value * (goal === "min" ? 1 : -1));
  const allowed = trials.filter(
    (trial) => trial.eligible && (trial.stock || !stock) && limits.every((limit) => meets(trial, limit)),
  );
  const front = undominated(allowed, pointOf);
  const stockFront = undominated(
    allowed.filter((trial) => trial.stock),
    pointOf,
  );
  const bestOf = (members) =>
    members.length && weights.some(Boolean)
      ? members[best(members.map(pointOf), weights, front.map(pointOf))]
      : null;
  return { allowed, front, limits, recommended: bestOf(front), bestStock: bestOf(stockFront) };
}

/** The search's limits and the reader's that lie inside the trial's intervals. */
export function borderline(trial, limits) {
  const straddles = ({ name, bound }) => {
    const { low, high } = trial.metrics[name] ?? {};
    return low != null && low < bound && bound < high;
  };
  return [...trial.borderline, ...limits.filter(straddles).map((limit) => limit.text)];
}

export function pickCommand({ search, objectives }, { limits, weights, stock }) {
  const conditions = [...limits.map((limit) => limit.text), ...(stock ? ["stock==true"] : [])];
  const options = conditions.flatMap((condition) => ["--where", condition]);
  if (weights.some((weight) => weight !== 1)) {
    options.push("--weights", objectives.map(({ name }, i) => `${name}=${weights[i]}`).join(","));
  }
  return command("pick", search, options);
}
