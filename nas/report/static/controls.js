// The reader's limits and weights. The inputs are built once, so that new results never disturb them.

import { asked, remember } from "./address.js";
import { Unreadable, limitOf, parseConditions } from "./conditions.js";
import { h, note, small } from "./dom.js";
import { rounded } from "./format.js";

const STOCK = "stock==true";
const MOST_WEIGHT = 5;

/** The nearest short number that `value` still meets as a limit. `sign` is 1 for an upper one. */
function admitting(value, sign) {
  const short = rounded(value);
  if (sign * short >= sign * value) return short;
  return rounded(short + sign * 10 ** (Math.floor(Math.log10(Math.abs(value))) - 3));
}

/** A text that stands for conditions, with a line under it for what is wrong with it. */
function conditionField(label, placeholder, prefix, changed) {
  const attributes = { type: "text", placeholder, "aria-label": label, spellcheck: "false", autocomplete: "off" };
  const input = h("input", { ...attributes, oninput: changed });
  const problem = h("small", { class: "worse" });
  const text = () => input.value.trim() && prefix + input.value.trim();

  /** Null if it cannot be read. */
  function limits(search) {
    try {
      problem.textContent = "";
      return text() ? parseConditions(text()).map((condition) => limitOf(condition, search)) : [];
    } catch (error) {
      if (!(error instanceof Unreadable)) throw error;
      problem.textContent = error.message;
      return null;
    } finally {
      input.setAttribute("aria-invalid", Boolean(problem.textContent));
    }
  }
  return { input, problem, text, limits, prefix };
}

/** A field, and a slider each of whose stops lets in more trials. The last stop is no limit at all. */
function limitControl({ name, goal }, changed) {
  const [sign, operator] = goal === "min" ? [1, "<="] : [-1, ">="];
  const label = `${name} ${goal === "min" ? "at most" : "at least"}`;
  const field = conditionField(label, "any", name + operator, changed);
  const slider = h("input", { type: "range", "aria-label": `Limit on ${name}` });
  let [axis, stops] = [null, []];
  const written = (stop) => `${stop}${axis.unit === "%" || axis.size > 1 ? axis.unit : ""}`;

  slider.addEventListener("input", () => {
    field.input.value = slider.value in stops ? written(stops[slider.value]) : "";
    changed();
  });
  return {
    ...field,
    elements: [h("span", {}, `Limit ${goal === "min" ? "≤" : "≥"}`), slider, field.input, field.problem],
    update(search) {
      axis = search.axes.find((other) => other.name === name);
      const eligible = search.trials.filter((trial) => trial.eligible);
      stops = [...new Set(eligible.map((trial) => admitting(axis.of(trial), sign)))];
      stops.sort((a, b) => sign * (a - b));
      const share = `${sign > 0 ? 0.8 : 1.2} * baseline`;
      const examples = [stops.length > 0 && written(stops[stops.length >> 1]), search.baseline && !axis.gap && share];
      field.input.placeholder = examples.filter(Boolean).join(" or ") || "any";
    },
    limits(search) {
      const limits = field.limits(search);
      const bound = limits?.[0]?.threshold / axis.size;
      slider.max = stops.length;
      slider.value = limits?.length ? stops.filter((stop) => sign * stop <= sign * bound).length - 1 : stops.length;
      slider.setAttribute("aria-valuetext", field.input.value || "none");
      return limits;
    },
  };
}

function weightControl({ name }, changed) {
  const label = `Weight of ${name}`;
  const slider = h("input", { type: "range", max: MOST_WEIGHT, step: 0.25, value: 1, "aria-label": label });
  const shown = h("span", { class: "weight" });
  let weight = 1; // an address may hold one that lies between the slider's stops
  slider.addEventListener("input", () => {
    weight = slider.valueAsNumber;
    changed();
  });
  return {
    elements: [h("span", {}, "Weight"), slider, shown],
    set: (value) => (slider.value = weight = value),
    read(used) {
      shown.textContent = used ? weight : "not used";
      return weight;
    },
  };
}

export function controls(objectives, changed) {
  const weighted = h("input", { type: "checkbox", onchange: changed });
  const stock = h("input", { type: "checkbox", onchange: changed });
  const more = conditionField("More conditions", "depth<=24 and weight_memory+kv_cache<=6GB", "", changed);
  const limits = objectives.map((objective) => limitControl(objective, changed));
  const weights = objectives.map((objective) =>
    weightControl(objective, () => {
      weighted.checked = true;
      changed();
    }),
  );

  /** As in `nas pick`, objectives that given weights leave out weigh nothing. */
  function set(where, weightsText) {
    const rest = where.filter((text) => text !== STOCK);
    stock.checked = where.includes(STOCK);
    for (const { input, prefix } of limits) {
      const own = rest.findIndex((text) => text.startsWith(prefix));
      input.value = own < 0 ? "" : rest.splice(own, 1)[0].slice(prefix.length);
    }
    more.input.value = rest.join(" and ");
    const given = new Map(weightsText?.split(",").map((part) => part.split("=")));
    const weightOf = (name) => (Number.isFinite(+given.get(name)) ? Math.max(+given.get(name), 0) : 0);
    weighted.checked = Boolean(weightsText);
    objectives.forEach(({ name }, i) => weights[i].set(weighted.checked ? weightOf(name) : 1));
  }
  set(asked().getAll("where"), asked().get("weights"));

  function reset() {
    set([], null);
    changed();
  }

  /** The `limits` are null while a condition cannot be read, and the `weights` unless they are used. */
  function read(search) {
    const where = [...[...limits, more].map(({ text }) => text()), stock.checked && STOCK].filter(Boolean);
    const amounts = weights.map((weight) => weight.read(weighted.checked));
    const weightsText = weighted.checked ? objectives.map(({ name }, i) => `${name}=${amounts[i]}`).join() : null;
    const parsed = [...limits, more].map((field) => field.limits(search));
    if (stock.checked) parsed.push([limitOf(parseConditions(STOCK)[0], search)]);
    remember({ where, weights: weightsText });
    return {
      limits: parsed.includes(null) ? null : parsed.flat(),
      weights: weighted.checked ? amounts : null,
      options: [...where.flatMap((text) => ["--where", text]), ...(weightsText ? ["--weights", weightsText] : [])],
    };
  }

  const group = ({ name, goal, unit }, i) =>
    h(
      "fieldset",
      {},
      h("legend", {}, name, " ", small(unit && `in ${unit}; `, `${goal === "min" ? "lower" : "higher"} is better`)),
      h("div", { class: "sliders" }, limits[i].elements, weights[i].elements),
    );
  const element = h(
    "div",
    { class: "controls card" },
    objectives.map(group),
    h("fieldset", {}, h("legend", {}, "More conditions"), more.input, more.problem),
    h(
      "div",
      { class: "spread" },
      h("div", {}, h("label", {}, stock, " Stock shapes only"), h("label", {}, weighted, " Choose by weights")),
      h("button", { type: "button", onclick: reset }, "Reset"),
    ),
    note("By weights, the choice is the member of the front whose worst weighted shortfall is least."),
  );
  return { element, read, update: (search) => limits.forEach((limit) => limit.update(search)) };
}
