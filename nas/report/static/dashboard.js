// The dashboard's entry point: the list of searches, with `?search=NAME` one of them, or with `?new` a new one.

import { actions } from "./actions.js";
import { asked } from "./address.js";
import { Refusal, SLOW_SECONDS, allSearches, get } from "./api.js";
import { empty, fill, folded, h, small, table } from "./dom.js";
import { duration, moment } from "./format.js";
import { searchPage } from "./search.js";
import { startPage } from "./start.js";
import { problemOf, progressBar, stateTag, tally } from "./status.js";

const ACTIVE_MS = 1000;
const IDLE_MS = 3000;
const SERVER = new URL(".", location).href.replace(/\/$/, "");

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
    cell: (search) => [tally(search), progressBar(search), small(folded(search.name, problemOf(search)))],
  },
  { title: "Front", label: "Front", kind: "number", cell: ({ front }) => front.length },
  { title: "Time", label: "Time", kind: "number unbroken", cell: ({ seconds }) => duration(seconds) },
  { title: "Created", label: "Created", kind: "number unbroken", cell: ({ created }) => moment(created) },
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
      const command = h("code", {}, `nas search --server ${SERVER}`);
      const none = empty("There are no searches yet. Begin with a new one here, or run ", command, ".");
      const list = searches.length ? table("searches", COLUMNS, searches.toReversed()) : none;
      const begin = h("a", { href: "?new", class: "primary" }, "New search");
      fill(main, h("header", { class: "spread" }, h("h1", {}, "Searches"), begin), list);
    }
    return searches.some((search) => search.active);
  };
}

function watchSearch(main, name) {
  const path = `searches/${encodeURIComponent(name)}`;
  const buttons = actions(path, (summary) => page.showSummary(summary));
  const page = searchPage(main, ["--server", SERVER], buttons);
  const changed = changeDetector();
  const versionOf = ({ created, revision, state, active }) => [created, revision, state, active].join();
  let shown;
  return async () => {
    const summary = await get(path);
    if (changed(summary)) page.showSummary(summary);
    if (versionOf(summary) !== shown) {
      const overview = await get(`${path}/overview`, SLOW_SECONDS);
      page.show(overview);
      shown = versionOf(overview.summary);
    }
    return summary.active;
  };
}

/** The page is built once. Asking for the searches after that shows whether the service still answers. */
function watchStart(main) {
  let built = false;
  return async () => {
    await (built ? get("searches?limit=1") : startPage(main));
    built = true;
    return false;
  };
}

async function poll(refresh, alert) {
  let active = false;
  try {
    active = await refresh();
    alert.textContent = "";
  } catch (error) {
    alert.textContent = `${error.message} Trying again…`;
    if (!(error instanceof Refusal)) console.error(error);
  }
  // A hidden tab gets no animation frames, and so leaves the service alone.
  setTimeout(() => requestAnimationFrame(() => poll(refresh, alert)), active ? ACTIVE_MS : IDLE_MS);
}

const name = asked().get("search");
const [main, alert] = [h("main"), h("div", { id: "problem", role: "alert" })];
const masthead = h(
  "div",
  { class: "masthead" },
  h("strong", {}, "aspect-nas"),
  (name || asked().has("new")) && h("a", { href: "./" }, "All searches"),
  name && h("a", { href: "?new" }, "New search"),
);
document.body.append(masthead, alert, main);
poll(name ? watchSearch(main, name) : asked().has("new") ? watchStart(main) : watchList(main), alert);
