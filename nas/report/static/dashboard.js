// The dashboard's entry point: the list of searches, or with `?search=NAME` one of them, kept up to date.

import { Refusal, allSearches, get } from "./api.js";
import { empty, fill, h, small, table } from "./dom.js";
import { duration, moment } from "./format.js";
import { searchPage } from "./search.js";
import { problemOf, progressBar, stateTag, tally } from "./status.js";

const ACTIVE_MS = 1000;
const IDLE_MS = 3000;

const COLUMNS = [
  {
    title: "Search",
    kind: "name",
    cell: ({ name, spec }) => [
      h("a", { href: `?${new URLSearchParams({ search: name })}`, "data-key": `search ${name}` }, name),
      small(spec.objectives.join(", ")),
    ],
  },
  { title: "State", cell: stateTag },
  {
    title: "Trials",
    kind: "reason",
    cell: (search) => [tally(search), progressBar(search), small(problemOf(search))],
  },
  { title: "Front", kind: "number", cell: ({ front }) => front.length },
  { title: "Time", kind: "number unbroken", cell: ({ seconds }) => duration(seconds) },
  { title: "Created", kind: "number unbroken", cell: ({ created }) => moment(created) },
];

/** A function that says whether a value differs from the one that it was last given. */
function changeDetector() {
  let last;
  return (value) => {
    const before = last;
    last = JSON.stringify(value);
    return last !== before;
  };
}

// A watcher gives a function that refreshes its page, and resolves to whether anything is running.

function watchList(main) {
  const changed = changeDetector();
  return async () => {
    const searches = await allSearches();
    if (changed(searches)) {
      const none = empty("There are no searches yet. Start one with ", h("code", {}, "nas search"), ".");
      const list = searches.length ? table("searches", COLUMNS, searches.toReversed()) : none;
      fill(main, h("header", {}, h("h1", {}, "Searches")), list);
    }
    return searches.some((search) => search.active);
  };
}

function watchSearch(main, name) {
  const path = `searches/${encodeURIComponent(name)}`;
  const page = searchPage(main);
  const changed = changeDetector();
  const versionOf = ({ created, revision, state, active }) => [created, revision, state, active].join();
  let shown;
  return async () => {
    const summary = await get(path);
    if (changed(summary)) page.showSummary(summary);
    if (versionOf(summary) !== shown) {
      const overview = await get(`${path}/overview`);
      page.show(overview);
      shown = versionOf(overview.summary);
    }
    return summary.active;
  };
}

async function poll(refresh, alert) {
  let active = false;
  try {
    active = await refresh();
    alert.textContent = "";
  } catch (error) {
    alert.textContent = error.message;
    if (!(error instanceof Refusal)) console.error(error);
  }
  // A hidden tab gets no animation frames, and so leaves the service alone.
  setTimeout(() => requestAnimationFrame(() => poll(refresh, alert)), active ? ACTIVE_MS : IDLE_MS);
}

const name = new URLSearchParams(location.search).get("search");
const [main, alert] = [h("main"), h("div", { id: "problem", role: "alert" })];
const masthead = h(
  "div",
  { class: "masthead" },
  h("strong", {}, "aspect-nas"),
  name && h("a", { href: "./" }, "All searches"),
);
document.body.append(masthead, alert, main);
poll(name ? watchSearch(main, name) : watchList(main), alert);
