// Tables of trials: those that can be compared, and those that ended badly.

import { figureCell, tags, ties } from "./cells.js";
import { disclosure, empty, folded, h, note, small, table, tag } from "./dom.js";
import { commonScale, silhouette } from "./drawing.js";
import { count, described, plural } from "./format.js";

export function trialTable(key, trials, search, choice, compared, toggle) {
  const scale = commonScale(trials.map((trial) => trial.shape));
  const checkbox = (trial) =>
    h("input", {
      type: "checkbox",
      "aria-label": `Compare trial ${trial.id}`,
      "data-key": `${key} ${trial.id}`,
      checked: compared.includes(trial),
      disabled: trial === choice.recommended,
      onchange: () => toggle(trial.id),
    });
  const outline = ({ name, shape, params }) =>
    h(
      "div",
      { class: "outline" },
      silhouette(shape, scale),
      h("div", {}, described({ name, shape }), small(`${count(params.total)} parameters`)),
    );
  const objectiveColumn = ({ name }) => {
    const source = trials.find((trial) => trial.metrics[name])?.metrics[name].source;
    return {
      title: [name, small(source)],
      label: name,
      kind: "number",
      cell: (trial) => figureCell(trial, name, search.summary, source),
    };
  };
  const columns = [
    { title: "Compare", kind: "choose", cell: checkbox },
    { title: "Trial", kind: "number id", cell: (trial) => trial.id },
    { title: "Layers × width", kind: "shape", cell: outline },
    ...search.objectives.map(objectiveColumn),
    {
      title: "Notes",
      kind: "notes",
      cell: (trial) => [tags(trial, choice), ties(trial), trial.reason && small(trial.reason)],
    },
  ];
  return table(key, columns, trials, (trial) => (trial === choice.recommended ? "chosen" : null));
}

function story(trial) {
  const failure = ({ metric, seed, error, traceback }, index) =>
    disclosure(`failure ${trial.id} ${index}`, `${metric}, seed ${seed}`, h("pre", {}, traceback || error));
  return [h("div", {}, folded(`reason ${trial.id}`, trial.reason ?? trial.failures[0]?.error ?? "")), trial.failures.map(failure)];
}

export function failures({ trials, summary: { counts } }) {
  const ended = (trial) => trial.state === "failed" || trial.state === "infeasible";
  const listed = trials.filter((trial) => ended(trial) || trial.failures.length);
  const stopped =
    counts.stopped > 0 &&
    ` ${plural(counts.stopped, "trial")} stopped early, which is no failure: see the trials below.`;
  if (!listed.length) return empty("No trial failed.", stopped);
  const columns = [
    { title: "Trial", kind: "number id", cell: (trial) => trial.id },
    { title: "State", cell: (trial) => tag(trial.state, trial.state) },
    { title: "Layers × width", kind: "shape", cell: described },
    { title: "Reason", kind: "reason", cell: story },
  ];
  const [shown, all] = [trials.filter(ended).length, counts.failed + counts.infeasible];
  return [
    table("failures", columns, listed),
    note(
      shown < all && `These are ${shown} of the ${plural(all, "trial")} that failed or were infeasible.`,
      stopped,
    ),
  ];
}
