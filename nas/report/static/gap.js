// Gaps: predictions in % above the baseline, in the words of nas/pareto/gap.py.

import { figure } from "./format.js";

const FURTHER = ["prior", "proxy", "extra_tokens"];

export const furtherNames = (name) => FURTHER.map((field) => `${name}.${field}`);

/** The gap with its further values, or null if this metric is no gap. */
export function gapOf({ metrics }, name) {
  const [prior, proxy, extraTokens] = furtherNames(name).map((key) => metrics[key]?.value);
  if (metrics[name]?.unit !== "%" || metrics[name].interval !== "prediction" || prior === undefined) return null;
  const { value, low, high } = metrics[name];
  return { value, low, high, prior, proxy, extraTokens, exact: low === high };
}

const signed = (value, digits) => (value ? `${value > 0 ? "+" : "−"}${Math.abs(value).toFixed(digits)}` : "0");

const signedPercent = (value) => `${signed(value, Math.abs(value) < 10 ? 2 : 1)}%`;

/** Such as `+0.43% (−0.2 to +1.0)`. */
export function formatGap({ value, low, high }) {
  const digits = high - low < 0.5 ? 2 : 1;
  return signedPercent(value) + (low === high ? "" : ` (${signed(low, digits)} to ${signed(high, digits)})`);
}

/** Any metric of a trial, with its interval. */
export const figureOf = (trial, name) => (gapOf(trial, name) ? formatGap : figure)(trial.metrics[name]);

export function tokensNeeded({ value, extraTokens }) {
  if (extraTokens === undefined) return value > 0 ? "over 100× the tokens" : "under 1% of the tokens";
  const whole = Math.round(extraTokens);
  if (whole >= 100) return `${(1 + extraTokens / 100).toFixed(whole < 895 ? 1 : 0)}× the tokens`;
  return whole ? `${Math.abs(whole)}% ${whole > 0 ? "more" : "fewer"} tokens` : "the same tokens";
}

export const sources = ({ prior, proxy }) =>
  `prior ${signedPercent(prior)}${proxy === undefined ? "" : `, proxies ${signedPercent(proxy)}`}`;
