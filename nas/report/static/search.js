// The page of one search. The dashboard and the report both show it; only the dashboard updates it.

import { asked, remember } from "./address.js";
import { objectiveAxis } from "./charts.js";
import { choose } from "./choice.js";
import { MOST_PINNED, comparisonView } from "./comparison.js";
import { controls } from "./controls.js";
import { disclosure, fill, folded, h, section } from "./dom.js";
import { command, plural } from "./format.js";
import { frontView } from "./front.js";
import { conditions, heading, problemOf } from "./status.js";
import { trendsView } from "./trends.js";
import { failures, trialTable } from "./trials.js";

/** The overview, flattened. Only `comparable` trials are plotted: a stopped one saw fewer tokens. */
function searchOf({ trials: page, ...rest }) {
  const comparable = page.trials.filter(
    (trial) => trial.state === "complete" && page.objectives.every(({ name }) => trial.metrics[name]),
  );
  return {
    ...rest,
    ...page,
    comparable,
    // An older service sends no rule.
    rule: rest.rule ?? {
      axes: page.objectives.map(({ name, goal }) => ({ name, sign: goal === "min" ? 1 : -1 })),
    },
    axes: page.objectives.map((objective) => objectiveAxis(objective, comparable)),
  };
}

function notices({ summary, objectives, warnings, notes, trials }) {
  const all = Object.values(summary.counts).reduce((sum, n) => sum + n, 0);
  const sampled =
    trials.length < all &&
    `This page holds ${trials.length.toLocaleString("en")} of ${all.toLocaleString("en")} trials: the front, the baseline, ` +
      "some failures and an even sample of the rest. nas pick sees them all, so its choice can differ.";
  const problem = problemOf(summary);
  // The warnings give the reason of a search that has finished, or that never started.
  const told = problem === summary.reason && (summary.state === "finished" || objectives.length === 0);
  const lines = [!told && problem, ...notes, sampled].filter(Boolean);
  const further = warnings.filter((text) => !notes.includes(text));
  const items = (texts) => texts.map((text) => h("li", {}, folded(text, text)));
  return [
    lines.length > 0 && h("ul", { class: "notices", "aria-label": "Warnings" }, items(lines)),
    further.length > 0 &&
      disclosure("further notes", plural(further.length, "lesser note"), h("ul", {}, items(further))),
  ];
}

/** The views of a search that has started, and so has its objectives. */
function results(parent, search) {
  // Until the reader chooses, the baseline is compared.
  let chosen = asked().get("compare")?.split(",").map(Number).filter(Boolean).slice(0, MOST_PINNED);
  const pinned = () => chosen ?? (search.baseline ? [search.baseline.id] : []);
  let choice;
  const inputs = controls(search.objectives, redraw);
  const front = frontView(search.objectives, inputs.element, toggle);
  const comparison = comparisonView(toggle);
  const trends = trendsView(search.objectives, toggle);
  const [failed, all, setup] = [h("div"), h("div"), h("div")];
  const everyTrial = h(
    "details",
    { ontoggle: () => listAll() },
    h("summary", {}, "Show every trial on this page"),
    all,
  );
  const sections = [
    front.element,
    comparison.element,
    trends.element,
    section("failures", "Failures", failed),
    section("trials", "Trials", everyTrial),
    section("conditions", "Conditions", setup),
  ];
  const links = sections.map((part) => h("a", { href: `#${part.id}` }, part.firstChild.textContent));
  parent.replaceChildren(h("nav", { "aria-label": "Sections" }, links), ...sections);

  /** The browser looks for the address's section before there is any. */
  function showSection() {
    everyTrial.open ||= location.hash === "#trials";
    listAll();
    sections.find(({ id }) => location.hash === `#${id}`)?.scrollIntoView();
  }
  addEventListener("hashchange", showSection);

  function compared() {
    const others = pinned().map((id) => search.trials.find((trial) => trial.id === id));
    return [...new Set([choice.recommended, ...others])].filter(Boolean);
  }

  function toggle(id) {
    chosen = pinned().includes(id) ? pinned().filter((pin) => pin !== id) : [...pinned(), id].slice(-MOST_PINNED);
    remember({ compare: chosen.join() || "none" });
    redraw();
  }

  function listAll() {
    // Hundreds of rows would slow the sliders down, so they exist only while they are shown.
    fill(all, everyTrial.open && trialTable("all", search.trials, search, choice, compared(), toggle));
  }

  function redraw() {
    const wishes = inputs.read(search);
    choice = choose(search, wishes);
    front.update(search, choice, compared(), command("pick", search, wishes.options));
    comparison.update(search, choice, compared());
    listAll();
  }

  return (latest) => {
    const first = !choice;
    search = latest;
    inputs.update(search);
    redraw();
    trends.update(search);
    fill(failed, failures(search));
    fill(setup, conditions(search.summary));
    if (first) showSection();
  };
}

/** `flags` make a command find this search, and `actions` can change it. */
export function searchPage(parent, flags, actions = null) {
  const [header, warnings, body] = [h("header"), h("div"), h("div")];
  let update, objectives;
  parent.replaceChildren(header, actions?.element ?? "", warnings, body);

  function showSummary(summary) {
    document.title = `${summary.name} · aspect-nas`;
    fill(header, heading(summary));
    actions?.update(summary);
  }

  function show(overview) {
    const search = { ...searchOf(overview), flags };
    showSummary(search.summary);
    fill(warnings, notices(search));
    if (objectives !== JSON.stringify(search.objectives)) {
      objectives = JSON.stringify(search.objectives);
      body.replaceChildren();
      update = search.objectives.length ? results(body, search) : null;
    }
    update?.(search);
  }
  return { show, showSummary };
}
