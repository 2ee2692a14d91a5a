// The reader's limits and weights. The inputs are built once, so that new results never disturb them.

import { h, note, small } from "./dom.js";
import { rounded } from "./format.js";

/** The nearest short number that `value` still meets as a limit. `sign` is 1 for an upper one. */
function admitting(value, sign) {
  const short = rounded(value);
  if (sign * short >= sign * value) return short;
  return rounded(short + sign * 10 ** (Math.floor(Math.log10(Math.abs(value))) - 3));
}

/** A number, and a slider each of whose stops lets in more trials. The last stop is no limit at all. */
function limitControl(axis, changed) {
  const { name, goal } = axis;
  const sign = goal === "min" ? 1 : -1;
  const label = `${name} ${goal === "min" ? "at most" : "at least"}`;
  const number = h("input", { type: "number", step: "any", placeholder: "any", "aria-label": label });
  const slider = h("input", { type: "range", "aria-label": `Limit on ${name}` });
  const unit = h("span", { class: "unit" });
  let stops = [];

  function place() {
    const within = stops.filter((stop) => sign * stop <= sign * number.valueAsNumber);
    slider.max = stops.length;
    slider.value = number.value === "" ? stops.length : within.length - 1;
    slider.setAttribute("aria-valuetext", number.value === "" ? "none" : `${number.value} ${axis.unit}`);
  }
  number.addEventListener("input", () => {
    place();
    changed();
  });
  slider.addEventListener("input", () => {
    number.value = stops[slider.value] ?? "";
    place();
    changed();
  });

  return {
    elements: [
      h("span", {}, `Limit ${goal === "min" ? "≤" : "≥"}`),
      slider,
      h("span", { class: "amount" }, number, unit),
    ],
    update(latest, trials) {
      if (number.value === "") axis = latest; // a limit must keep the unit that it was typed in
      unit.textContent = axis.unit;
      stops = [...new Set(trials.map((trial) => admitting(axis.of(trial), sign)))].sort(
        (a, b) => sign * (a - b),
      );
      place();
    },
    read() {
      if (number.value === "") return [];
      const text = `${name}${goal === "min" ? "<=" : ">="}${number.valueAsNumber}${axis.size > 1 ? axis.unit : ""}`;
      return [{ name, goal, text, bound: number.valueAsNumber * axis.size }];
    },
    reset() {
      number.value = "";
      place();
    },
  };
}

function weightControl({ name }, changed) {
  const slider = h("input", {
    type: "range",
    max: 5,
    step: 0.25,
    value: 1,
    "aria-label": `Weight of ${name}`,
  });
  const shown = h("span", { class: "weight" }, slider.value);
  slider.addEventListener("input", () => {
    shown.textContent = slider.value;
    changed();
  });
  return {
    elements: [h("span", {}, "Weight"), slider, shown],
    read: () => slider.valueAsNumber,
    reset() {
      slider.value = shown.textContent = "1";
    },
  };
}

export function controls(axes, changed) {
  const limits = axes.map((axis) => limitControl(axis, changed));
  const weights = axes.map((axis) => weightControl(axis, changed));
  const stock = h("input", { type: "checkbox", onchange: changed });

  function reset() {
    for (const control of [...limits, ...weights]) control.reset();
    stock.checked = false;
    changed();
  }
  const group = ({ name, goal }, i) =>
    h(
      "fieldset",
      {},
      h("legend", {}, name, " ", small(goal === "min" ? "lower is better" : "higher is better")),
      h("div", { class: "sliders" }, limits[i].elements, weights[i].elements),
    );

  return {
    element: h(
      "div",
      { class: "controls card" },
      axes.map(group),
      h(
        "div",
        { class: "spread" },
        h("label", {}, stock, " Stock shapes only"),
        h("button", { type: "button", onclick: reset }, "Reset"),
      ),
      note("The recommendation is the member of the front whose worst weighted shortfall is least."),
    ),
    update(latest, trials) {
      limits.forEach((limit, i) => limit.update(latest[i], trials));
    },
    read: () => ({
      limits: limits.flatMap((limit) => limit.read()),
      weights: weights.map((weight) => weight.read()),
      stock: stock.checked,
    }),
  };
}
