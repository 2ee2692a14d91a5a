// Numbers, shapes and commands, written as the command line writes them.

const COUNTS = Object.entries({ P: 1e15, T: 1e12, B: 1e9, M: 1e6, k: 1e3 });
const BYTES = Object.entries({ TiB: 2 ** 40, GiB: 2 ** 30, MiB: 2 ** 20, KiB: 2 ** 10 });

export const rounded = (value, digits = 4) => Number(value.toPrecision(digits));

export const plural = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

export function count(value) {
  const short = rounded(value, 3);
  const [suffix, size] = COUNTS.find(([, size]) => Math.abs(short) >= size) ?? ["", 1];
  return `${rounded(short / size, 3)}${suffix}`;
}

/** The unit in which to show values about this large, and its size in their own unit. */
export function multiple(value, unit) {
  if (unit !== "bytes") return [unit, 1];
  return BYTES.find(([, size]) => Math.abs(value) >= size) ?? ["B", 1];
}

export function quantity(value, unit) {
  const [shown, size] = multiple(value, unit);
  const number = Math.abs(value / size) >= 1e4 ? count(value / size) : rounded(value / size);
  return unit === "%" ? `${number}%` : `${number} ${shown}`.trimEnd();
}

/** An estimate with half the width of its interval, or its ends if it is lopsided, in the digits that matter. */
export function figure({ value, unit, low, high }) {
  const reach = low == null || high == null ? 0 : (high - low) / 2;
  const size = Math.abs(value);
  if (!reach) return quantity(value, unit);
  if (unit === "bytes" || size <= 1e-4 || size >= 1e4)
    return `${quantity(value, unit)} ±${percent(reach / (size || 1))}`;
  const digits = Math.min(Math.max(1 - Math.floor(Math.log10(reach)), 0), 5);
  if (high - value > 1.5 * (value - low))
    return `${`${value.toFixed(digits)} ${unit}`.trimEnd()} (${low.toFixed(digits)} to ${high.toFixed(digits)})`;
  return `${value.toFixed(digits)} ±${reach.toFixed(digits)} ${unit}`.trimEnd();
}

export function duration(seconds) {
  if (seconds < 90) return `${rounded(seconds, 2)} s`;
  return seconds < 5400 ? `${rounded(seconds / 60, 2)} min` : `${rounded(seconds / 3600, 3)} h`;
}

export const moment = (iso) => `${new Date(iso).toISOString().slice(0, 16).replace("T", " ")} UTC`;

/** A knob's value, or a condition of a measurement. */
export function setting(value) {
  if (typeof value === "number") return String(Number.isInteger(value) ? value : rounded(value, 3));
  return typeof value === "string" ? value : JSON.stringify(value);
}

export const aspectRatio = ({ layers }) => mean(layers.map((layer) => layer.width)) / layers.length;

/** Such as `5 × 48-16-48, d_ff 44..136`: the widths at the ends and the turn. */
function shapeSummary({ layers, tied, resize }) {
  const widths = layers.map((layer) => layer.width);
  const routed = layers.filter((layer) => layer.experts > 1);
  const local = layers.map((layer) => layer.window).filter(Boolean);
  const range = (sizes) => [...new Set([Math.min(...sizes), Math.max(...sizes)])].join("..");
  const hybrid = layers.some((layer) => layer.mixer);
  const ends = [widths[0], widths.at(-1)];
  const turns = [Math.max(...widths), Math.min(...widths)]
    .filter((width) => !ends.includes(width))
    .sort((a, b) => widths.indexOf(a) - widths.indexOf(b));
  const outline = new Set(widths).size === 1 ? [ends[0]] : [ends[0], ...turns, ends[1]];
  const { kv_rank } = layers[0];
  const counted = (size, noun) => {
    const sizes = range(layers.map((layer) => layer[size]));
    return `${sizes} ${noun}${sizes === "1" ? "" : "s"}`;
  };
  const shares = layers.some((layer) => layer.kv_heads < layer.heads);
  const { experts, active_experts = 1, d_ff, shared_d_ff } = routed[0] ?? {};
  const shared = shared_d_ff ? ` and ${rounded(shared_d_ff / d_ff, 3)} shared` : "";
  const parts = [
    `${layers.length} × ${outline.join("-")}`,
    `d_ff ${range((routed.length ? routed : layers).map((layer) => layer.d_ff).filter(Boolean))}`,
    kv_rank && `latent rank ${kv_rank}`,
    !hybrid && !kv_rank && shares && `${counted("heads", "head")}, ${counted("kv_heads", "KV head")}`,
    local.length && `window ${range(local)} in ${local.length} of ${layers.length}`,
    experts && `${active_experts} of ${experts} experts${shared}`,
    hybrid ? "hybrid" : experts && routed.length < layers.length && `${layers.length - routed.length} dense`,
    tied && "tied",
    resize === "pad" && "padded",
  ];
  return parts.filter(Boolean).join(", ");
}

/** A trial's shape, after its name if it has one. */
export const described = ({ name, shape }) => (name ? `${name} (${shapeSummary(shape)})` : shapeSummary(shape));

const quoted = (word) =>
  /^[\w@%+:,./-][\w@%+=:,./-]*$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;

/** A `nas` command on a search, for a POSIX shell. A name that looks like an option goes last, after `--`. */
export function command(verb, { summary: { name }, flags }, options) {
  const words = name.startsWith("-") ? [...options, ...flags, "--", name] : [name, ...options, ...flags];
  return ["nas", verb, ...words].map(String).map(quoted).join(" ");
}
