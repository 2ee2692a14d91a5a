// A search's state and progress, and the conditions that it ran under.

import { disclosure, h, small, tag } from "./dom.js";
import { duration, moment, percent, plural, quantity, setting } from "./format.js";

export const stateTag = ({ state }) => tag(state, state);

export const problemOf = ({ reason, job }) => [...new Set([reason, job?.error])].filter(Boolean).join("\n");

export function tally({ counts }) {
  const parts = Object.entries(counts).filter(([, n]) => n);
  return parts.map(([state, n]) => `${n.toLocaleString("en")} ${state}`).join(", ") || "no trials";
}

export function progressBar({ active, progress, state, job, share_done: share, seconds_left: left }) {
  if (!active) return null;
  const waiting = state === "queued" || job?.state === "queued";
  const { phase, done, total, running, front } = progress ?? {
    phase: waiting ? "Waiting for a job runner" : "Starting",
  };
  const parts = [
    total > 0 ? `${phase}: ${total < 1e6 ? `${done} of ${total}` : percent(done / total)}` : phase,
    running > 0 && `${running} running, ${front} on the front`,
    left >= 1 && `about ${duration(left)} left`,
  ];
  const amounts = total > 0 ? { value: share ?? done / total } : {};
  return h(
    "div",
    { class: "progress" },
    h("progress", { "aria-label": phase, ...amounts }),
    small(parts.filter(Boolean).join(" · ")),
  );
}

export function heading(summary) {
  const { name, spec, created, seconds, reused, trials_wanted: wanted } = summary;
  const facts = [
    tally(summary) + (summary.state !== "finished" && wanted ? ` (${wanted} wanted)` : ""),
    `${spec.space.kind} space`,
    spec.limits.length > 0 && `limits: ${spec.limits.join(", ")}`,
    seconds > 0 && duration(seconds),
    reused > 0 && `${plural(reused, "measurement")} reused`,
    moment(created),
  ];
  return [
    h("div", { class: "title" }, h("h1", {}, name), stateTag(summary)),
    h("p", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    progressBar(summary),
  ];
}

export function conditions({ metrics, environment, spec }) {
  const listed = (values) =>
    Object.entries(values)
      .map(([name, value]) => `${name}=${setting(value)}`)
      .join(", ");
  const { cpu, cores, memory, gpus, platform, python, libraries } = environment;
  const rows = Object.values(metrics).map(({ name, tokens, conditions }) => [
    name,
    listed({ ...(tokens && { tokens }), ...conditions }),
  ]);
  if (libraries) {
    rows.push([
      "Machine",
      [cpu, plural(cores, "core"), quantity(memory, "bytes"), ...gpus.map(setting), platform].join(", "),
    ]);
    rows.push(["Software", listed({ python, ...libraries })]);
  }
  return [
    h(
      "dl",
      {},
      rows.map(([name, text]) => [h("dt", {}, name), h("dd", {}, text || "–")]),
    ),
    disclosure("spec", "The spec", h("pre", {}, JSON.stringify(spec, null, 2))),
  ];
}
