// The page to begin on: a question, its predicted front, and the search that tests it.

import { asked, remember } from "./address.js";
import { Refusal, get, post } from "./api.js";
import { download, fill, folded, h, note, section, small } from "./dom.js";
import { count } from "./format.js";
import { predictionView } from "./prediction.js";

const PAUSE_MS = 300;
// Without a question in the address, the page opens on this one.
const EXAMPLE = "baseline=smollm2-135m&tokens=600B&hardware=cpu-core&runtime=llama.cpp&quant=q4_k_m&context=4096";

const option = (value, text = value) => h("option", { value }, text);
const textInput = (name, placeholder) =>
  h("input", { type: "text", name, placeholder, spellcheck: "false", autocomplete: "off" });
const labelled = (title, input, hint) =>
  h("div", {}, h("label", {}, title, input), hint && small(hint));
const valuesOf = (form) => Object.fromEntries([...form.elements].filter((e) => e.name).map((e) => [e.name, e.value.trim()]));
const stated = (values) => Object.fromEntries(Object.entries(values).filter(([, value]) => value));

function questionForm({ models, hardware, runtimes }) {
  const select = (name, none, options) => h("select", { name }, option("", none), options);
  const model = ({ name, params }) => option(name, `${name} (${count(params)})`);
  const form = h(
    "form",
    { class: "question card", "aria-label": "Question", onsubmit: (event) => event.preventDefault() },
    labelled("Model to improve on", select("baseline", "none: give a budget", models.map(model))),
    labelled("Parameter budget", textInput("budget", "the model's, or such as 1B")),
    labelled("Training tokens", textInput("tokens", "20 per parameter")),
    labelled("Hardware", h("select", { name: "hardware" }, hardware.map(({ name }) => option(name)))),
    labelled("Runtime", select("runtime", "the hardware's usual one", runtimes.map(({ name }) => option(name)))),
    labelled("Quantisation", select("quant", "none", [])),
    labelled("Context", textInput("context", "1024")),
    labelled("Batch", textInput("batch", "1")),
    labelled("Devices", textInput("devices", "1")),
    labelled("Limits", textInput("where", "latency <= 0.8 * baseline")),
  );
  const fields = form.elements;

  function offerQuants(chosen) {
    const runtime = fields.runtime.value || hardware.find(({ name }) => name === fields.hardware.value)?.runtime;
    const quants = runtimes.find(({ name }) => name === runtime)?.quants ?? [];
    fill(fields.quant, option("", "none"), quants.map((name) => option(name)));
    fields.quant.value = quants.includes(chosen) ? chosen : "";
  }
  const given = [...fields].some(({ name }) => asked().has(name)) ? asked() : new URLSearchParams(EXAMPLE);
  for (const field of fields) field.value = given.get(field.name) ?? "";
  fields.hardware.value ||= hardware[0].name;
  offerQuants(given.get("quant"));
  for (const field of [fields.hardware, fields.runtime]) field.addEventListener("input", () => offerQuants(fields.quant.value));
  return form;
}

function searchForm(question) {
  const problem = h("div", { class: "worse", "aria-live": "polite" });

  async function withSpec(event, use) {
    event.preventDefault();
    fill(problem);
    buttons.disabled = true;
    try {
      await use(await post("advice", { ...question(), ...stated(valuesOf(form)) }));
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      fill(problem, folded("refusal", error.message));
    } finally {
      buttons.disabled = false;
    }
  }
  async function start({ search }) {
    const { name } = await post("searches", search);
    location.assign(`?${new URLSearchParams({ search: name })}`);
  }
  const save = (event) => withSpec(event, ({ spec }) => download("spec.toml", spec));
  const buttons = h(
    "fieldset",
    { class: "actions inline" },
    h("button", { class: "primary" }, "Start the search"),
    h("button", { type: "button", onclick: save }, "Download its spec"),
  );
  const timings = [option("predicted", "predicted for that hardware"), option("measured", "measured where it runs")];
  const form = h(
    "form",
    { class: "card", "aria-label": "Search", onsubmit: (event) => withSpec(event, start) },
    h(
      "div",
      { class: "question" },
      labelled("Name", textInput("name", "numbered")),
      labelled("Compute", textInput("compute", "10m on a CPU, 2h on GPUs"), "The workers' time, added up."),
      labelled("Text", textInput("data", "Python's standard library"), "A path in the service's data folders."),
      labelled("Timings", h("select", { name: "timings" }, timings)),
    ),
    buttons,
    problem,
  );
  return form;
}

export async function startPage(main) {
  document.title = "New search · aspect-nas";
  const form = questionForm(await get("catalog"));
  const question = () => stated(valuesOf(form));
  const [prediction, problem] = [predictionView(), h("div", { class: "no-match", "aria-live": "polite" })];
  const testing = section(
    "test",
    "Test it",
    note("A search trains small proxies of these shapes, which narrows what the published runs leave open."),
    searchForm(question),
  );
  const answer = section("prediction", "Predicted front", problem, prediction.element);
  let [timer, running, wanted] = [null, false, null];

  // One question is on its way at a time, and only the answer to the latest is shown.
  async function predict() {
    if (running) return;
    const asking = wanted;
    running = true;
    const result = await post("advice", asking).catch((error) => error);
    running = false;
    if (asking !== wanted) return predict();
    const failed = result instanceof Error;
    answer.removeAttribute("aria-busy");
    fill(problem, failed && folded("prediction", result.message));
    prediction.element.hidden = testing.hidden = failed;
    if (!failed) prediction.show(result);
  }
  function changed() {
    wanted = question();
    remember(valuesOf(form));
    answer.setAttribute("aria-busy", true);
    clearTimeout(timer);
    timer = setTimeout(predict, timer ? PAUSE_MS : 0);
  }
  form.addEventListener("input", changed);
  prediction.element.hidden = testing.hidden = true;
  const lead = "Say what you have, how long you will train, and where it will run. Nothing is trained until you ask.";
  fill(main, h("header", {}, h("h1", {}, "New search"), h("p", { class: "muted" }, lead)), form, answer, testing);
  changed();
}
