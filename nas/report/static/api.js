// Calling the service's API, and asking for its token when it wants one.

import { h, note } from "./dom.js";

const TOKEN = "aspect-nas token";
const QUICK_SECONDS = 10;
export const SLOW_SECONDS = 60;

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

async function request(path, seconds, options = {}) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    let response, text;
    try {
      response = await fetch(`api/v1/${path}`, { ...options, headers, signal: AbortSignal.timeout(1000 * seconds) });
      text = await response.text();
    } catch (error) {
      const hung = error.name === "TimeoutError";
      throw new Refusal(hung ? `The service has not answered for ${seconds} s.` : "The service does not answer.");
    }
    if (response.ok) return JSON.parse(text);
    if (response.status !== 401) {
      const isOurs = response.headers.get("Content-Type") === "application/problem+json";
      throw new Refusal(isOurs ? JSON.parse(text).detail : `The service answered with status ${response.status}.`);
    }
    sessionStorage.setItem(TOKEN, await askForToken(Boolean(token)));
  }
}

export const get = (path, seconds = QUICK_SECONDS) => request(path, seconds);

export const post = (path, body) =>
  request(path, SLOW_SECONDS, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

export async function allSearches() {
  let page = await get("searches");
  const found = page.searches;
  while (page.next !== null) {
    page = await get(`searches?cursor=${page.next}`);
    found.push(...page.searches);
  }
  return found;
}
