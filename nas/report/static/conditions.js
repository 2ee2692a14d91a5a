// Conditions such as `latency <= 0.8 * baseline`, as nas/pareto/where.py reads them. They are never evaluated.

import { aspectRatio, mean, quantity } from "./format.js";

/** A text is no condition. The message is for the reader. */
export class Unreadable extends Error {}

const MAX_LENGTH = 2000;
const NAME = "[A-Za-z_][\\w.@-]*";
const CONDITION = new RegExp(
  `^\\s*(${NAME}(?:\\s*\\+\\s*${NAME})*)\\s*(<=|>=|==|!=|[<>=≤≥])\\s*([^<>=!≤≥\\s][^<>=!≤≥]*)$`,
);
const RELATIVE = /^(?:([^*]+?)\*)?baseline(?:([*/])([^+-]+))?([+-].+)?$/i;
const NUMBER =
  /^([+-]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(?:e[+-]?0?\d{1,2})?)\s*([^\s\d.,_+-]\S*)?$/i;

const SPELLINGS = { "=": "==", "≤": "<=", "≥": ">=" };
const OPERATORS = {
  "<=": (a, b) => a <= b,
  ">=": (a, b) => a >= b,
  "==": (a, b) => a === b,
  "!=": (a, b) => a !== b,
  "<": (a, b) => a < b,
  ">": (a, b) => a > b,
};

const scales = (table) => new Map(Object.entries(table));
const COUNTS = scales({ k: 1e3, m: 1e6, b: 1e9, g: 1e9, t: 1e12, "%": 0.01 });
const SECONDS = scales({ ns: 1e-9, us: 1e-6, µs: 1e-6, μs: 1e-6, ms: 1e-3, s: 1, min: 60, h: 3600 });
const BYTES = scales({ b: 1, bytes: 1 });
[..."kmgt"].forEach((prefix, i) => BYTES.set(`${prefix}b`, 1000 ** (i + 1)).set(`${prefix}ib`, 1024 ** (i + 1)));

const overLayers = (size, usual) => (trial) => mean(trial.shape.layers.map((layer) => layer[size] ?? usual));
const FACTS = scales({
  depth: (trial) => trial.shape.layers.length,
  width: overLayers("width"),
  d_model: (trial) => trial.shape.d_model,
  d_ff: overLayers("d_ff"),
  heads: overLayers("heads"),
  kv_heads: overLayers("kv_heads"),
  experts: overLayers("experts", 1),
  aspect_ratio: (trial) => aspectRatio(trial.shape),
  params: (trial) => trial.params.total,
  non_embedding_params: (trial) => trial.params.non_embedding,
  active_params: (trial) => trial.params.active,
  tied: (trial) => Number(trial.shape.tied),
  stock: (trial) => Number(trial.stock),
});

/** Without the error that floats add to a product of short decimals. */
const settled = (value) => Number(value.toPrecision(15));

/** A number in `unit`, from such as `5M`, `2MiB` or `500us`. */
function parseQuantity(text, unit) {
  const match = NUMBER.exec(text.trim());
  if (!match) throw new Unreadable(`cannot read '${text}' as a number; write it like 5ms, 2MiB or 1.5`);
  const [number, suffix] = [Number(match[1].replace(/[,_]/g, "")), (match[2] ?? "").toLowerCase()];
  const own = unit.toLowerCase();
  if (suffix === "" || suffix === own) return number;
  const known = [SECONDS, BYTES].find((table) => table.has(own)) ?? COUNTS;
  if (!known.has(suffix)) throw new Unreadable(`'${text}' cannot be converted to ${unit || "a plain number"}`);
  return settled((number * known.get(suffix)) / (known === COUNTS ? 1 : known.get(own)));
}

/** The bound is the first times the baseline's value, plus the second. */
function terms(bound, unit) {
  if (/^(true|false)$/i.test(bound) && !unit) return [0, Number(/^true$/i.test(bound))];
  if (!/baseline/i.test(bound)) return [0, parseQuantity(bound, unit)];
  const match = RELATIVE.exec(bound.replace(/\s/g, ""));
  if (!match) throw new Unreadable("write it like 0.8 * baseline, baseline - 20% or baseline + 5ms");
  const [, first = "1", how, second = "1", offset = "0"] = match;
  const [before, after] = [first, second].map((text) => parseQuantity(text, ""));
  if (Math.min(before, after) <= 0) throw new Unreadable("the baseline's factor must be above zero");
  const factor = how === "/" ? before / after : before * after;
  if (offset.endsWith("%") && unit !== "%") return [factor + parseQuantity(offset, ""), 0];
  return [factor, parseQuantity(offset, unit)];
}

/** The conditions in a text, each with its `names`, `operator` and `bound`. */
export function parseConditions(text) {
  if (text.length > MAX_LENGTH) throw new Unreadable(`a condition has at most ${MAX_LENGTH} characters`);
  return text.split(/\sand\s/i).map((part) => {
    const match = CONDITION.exec(part);
    if (!match) throw new Unreadable(`cannot read '${part.trim()}'; write it like latency<=5ms or depth>=4`);
    const names = match[1].split("+").map((name) => name.trim());
    return { names, operator: SPELLINGS[match[2]] ?? match[2], bound: match[3].trim() };
  });
}

/** A value of a trial by its name, and its unit. A further value may be named alone if only one has that name. */
function resolve(name, { trials, objectives }) {
  const units = new Map(objectives.map((objective) => [objective.name, objective.unit]));
  for (const trial of trials) for (const [key, { unit }] of Object.entries(trial.metrics)) units.set(key, unit);
  const further = [...units.keys()].filter((key) => key.includes(".") && key.replace(/^.*?\./, "") === name);
  if (!units.has(name) && FACTS.has(name)) return { name, unit: "", of: FACTS.get(name) };
  const full = units.has(name) ? name : further.length === 1 && further[0];
  if (!full) throw new Unreadable(`this search has no metric '${name}'`);
  return { name: full, unit: units.get(full), of: (trial) => trial.metrics[full]?.value ?? NaN };
}

/** A condition with its `threshold` as a number, and with functions that judge a trial. */
export function limitOf({ names, operator, bound }, search) {
  const values = names.map((name) => resolve(name, search));
  const [name, { unit }] = [values.map((value) => value.name).join(" + "), values[0]];
  if (values.some((value) => value.unit !== unit)) throw new Unreadable("only values of one unit can be added");
  const total = (trial) => values.reduce((sum, value) => sum + value.of(trial), 0);
  const [relative, [factor, offset]] = [/baseline/i.test(bound), terms(bound, unit)];
  if (relative && !search.baseline) throw new Unreadable("this search has no baseline; give a number");
  let threshold = relative ? factor * total(search.baseline) + offset : offset;
  if (Number.isNaN(threshold)) throw new Unreadable(`the baseline has no value of ${name}`);
  if (relative && (factor !== 1 || offset !== 0)) threshold = settled(threshold);
  const holds = (trial) => !Number.isNaN(total(trial)) && OPERATORS[operator](total(trial), threshold);
  const wanted = `${operator} ${bound}${relative ? ` (${quantity(threshold, unit)})` : ""}`;
  return {
    name,
    threshold,
    relative,
    holds,
    text: `${name} ${operator} ${bound}`,
    shortfall: (trial) => (holds(trial) ? 0 : Math.abs(total(trial) - threshold) / (Math.abs(threshold) || 1) + 1e-9),
    miss: (trial) => `${name} is ${quantity(total(trial), unit)}, not ${wanted}`,
    isBorderline(trial) {
      const reaches = values.map((value) => reach(trial, value.name, relative && search.baseline, factor));
      const [below, above] = [0, 1].map((side) => reaches.reduce((sum, both) => sum + both[side], 0));
      return total(trial) - below < threshold && threshold < total(trial) + above;
    },
  };
}

/** How far a value's 90% interval reaches down and up. Against a baseline, the drift that both share is left out. */
function reach(trial, name, baseline, factor) {
  const [ours, theirs] = [trial.metrics[name], baseline?.metrics?.[name]];
  if (ours?.low == null || (baseline && trial.baseline)) return [0, 0];
  const against = trial.against_baseline[name];
  if (!theirs?.error.sd || against?.low == null) return [ours.value - ours.low, ours.high - ours.value];
  const perError = (against.high - against.change) / Math.hypot(ours.error.sd, theirs.error.sd);
  return Array(2).fill(perError * Math.hypot(ours.error.sd, factor * theirs.error.sd));
}
