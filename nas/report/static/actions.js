// Cancelling, resuming and extending a search from its page.

import { Refusal, post } from "./api.js";
import { h } from "./dom.js";

/** `acted` is given the search's summary after each action. */
export function actions(path, acted) {
  const problem = h("span", { class: "worse", "aria-live": "polite" });
  const total = h("input", { type: "number", min: 1, step: 1, required: true, "aria-label": "Trials in all" });
  let wanted;

  async function act(event, verb, body) {
    event.preventDefault();
    problem.textContent = "";
    element.disabled = true;
    try {
      acted(await post(`${path}/${verb}`, body));
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      problem.textContent = error.message;
    } finally {
      element.disabled = false;
    }
  }
  const button = (text, verb) => h("button", { type: "button", onclick: (event) => act(event, verb, {}) }, text);
  const [cancel, resume] = [button("Cancel the search", "cancel"), button("Resume", "resume")];
  const extend = h(
    "form",
    { class: "inline", onsubmit: (event) => act(event, "resume", { trials: total.valueAsNumber }) },
    h("button", {}, "Extend"),
    h("label", {}, "to ", total, " trials"),
  );
  const element = h("fieldset", { class: "actions inline" }, cancel, resume, extend, problem);

  function update({ active, state, trials_wanted }) {
    cancel.hidden = !active;
    resume.hidden = active || state === "finished";
    extend.hidden = active || !trials_wanted;
    if (trials_wanted !== wanted) total.value = 2 * (wanted = trials_wanted);
  }
  return { element, update };
}
