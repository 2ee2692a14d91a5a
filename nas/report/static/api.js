// Reading the service's API, and asking for its token when it wants one.

import { h, note } from "./dom.js";

const TOKEN = "aspect-nas token";

/** The service gave no result. The message is for the reader. */
export class Refusal extends Error {}

function askForToken(wasWrong) {
  // A header can hold nothing but these characters.
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "[ -~]+",
    autocomplete: "off",
    autofocus: true,
  });
  const form = h(
    "form",
    {},
    h("h2", {}, "This service needs a token"),
    wasWrong && h("p", { class: "worse", role: "alert" }, "That token is wrong."),
    h("label", {}, "Token", input),
    note("It is kept in this tab until you close it."),
    h("button", {}, "Continue"),
  );
  const dialog = h("dialog", { "aria-label": "Sign in", onclose: () => dialog.showModal() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      dialog.remove();
      resolve(input.value.trim());
    });
  });
}

export async function get(path) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(`api/v1/${path}`, { headers }).catch(() => {
      throw new Refusal("The service does not answer. Trying again…");
    });
    if (response.ok) return response.json();
    if (response.status !== 401) {
      const problem = await response.json().catch(() => ({}));
      throw new Refusal(problem.detail ?? `The service answered with status ${response.status}.`);
    }
    sessionStorage.setItem(TOKEN, await askForToken(Boolean(token)));
  }
}

export async function allSearches() {
  let page = await get("searches");
  const found = page.searches;
  while (page.next !== null) {
    page = await get(`searches?cursor=${page.next}`);
    found.push(...page.searches);
  }
  return found;
}
