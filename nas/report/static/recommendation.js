// The shape to recommend from a front, and why: nas/pareto/recommendation.py, which explains the rule.

const TRADED = 0.005;
const LIKELY = 2 / 3;

export function lexically(ours, theirs) {
  const first = ours.findIndex((value, i) => value !== theirs[i]);
  return first < 0 ? 0 : ours[first] - theirs[first];
}

const least = (items, keyOf) => items.reduce((best, item) => (lexically(keyOf(item), keyOf(best)) < 0 ? item : best));
const subject = ({ name, is_gap }) => (is_gap ? name.replace(/_gap$/, "") : name);
const level = ({ sign, is_gap }, value) => (is_gap ? 100 + value : sign * value);

export const bestWord = ({ sign }) => (sign > 0 ? "least" : "most");

function inBrackets(chance) {
  if (chance === null) return " (the noise is unknown)";
  if (chance === 0 || chance === 1) return "";
  return ` (${chance > 0.95 ? "over 95" : chance < 0.05 ? "under 5" : Math.floor(100 * chance + 0.5)}% chance)`;
}

/** `axes` start with the held objective. The `baseline` is null if none is to be matched. */
export function recommend(front, axes, baseline, allowed) {
  const point = (trial) => axes.map(({ name, sign }) => sign * trial.metrics[name].value);
  const costsFirst = (trial) => [...point(trial).slice(1), point(trial)[0]];
  const [held, firstCost] = [axes[0], Math.min(1, axes.length - 1)];

  function changes(trial, other, first) {
    const words = axes.slice(first).map((axis, i) => {
      const [ours, theirs] = [trial, other].map((one) => level(axis, point(one)[first + i]));
      const [change, base] = [ours - theirs, Math.abs(theirs)];
      const side = `${change > 0 ? "more" : "less"} ${subject(axis)}`;
      if (!change || !base) return change ? side : `the same ${subject(axis)}`;
      const tenths = Math.floor((1000 * Math.abs(change)) / base + 0.5);
      const amount = tenths >= 30 ? Math.floor((100 * Math.abs(change)) / base + 0.5) : tenths / 10;
      return tenths ? `${amount}% ${side}` : `about the same ${subject(axis)}`;
    });
    return [words.slice(0, -1).join(", "), words.at(-1)].filter(Boolean).join(" and ");
  }

  if (!baseline) {
    const best = least(front, point);
    const most = point(best)[0] + TRADED * Math.abs(level(held, point(best)[0]));
    const close = front.filter((trial) => point(trial)[0] <= most);
    const [trial, within] = [least(close, costsFirst), `within ${100 * TRADED}% of`];
    return trial === best
      ? [trial, `It has the ${bestWord(held)} ${subject(held)}, and no cheaper shape is ${within} it.`]
      : [trial, `Its ${subject(held)} is ${within} the best shape's, with ${changes(trial, best, 1)}.`];
  }

  const [theirs, stays] = [point(baseline), front.includes(baseline)];
  const sorted = front.toSorted((a, b) => lexically(costsFirst(a), costsFirst(b)));
  const matching = sorted.filter((trial) => trial !== baseline && point(trial)[0] <= theirs[0]);
  const balance = (trial) =>
    point(trial).reduce((sum, ours, i) => {
      const size = Math.abs(level(axes[i], ours)) + Math.abs(level(axes[i], theirs[i]));
      return ours === theirs[i] ? sum : sum + (2 * (ours - theirs[i])) / size;
    }, 0);
  let [choices, among] = [matching, " within the limits"];
  if (allowed) {
    const gains = (trial) => axes.some(({ name }) => trial.against_baseline[name]?.verdict === "better");
    const distinct = matching.filter((trial) => !stays || gains(trial));
    choices = distinct.filter((trial) => point(trial).every((ours, i) => ours <= theirs[i]));
    among = choices.length ? " at no higher cost" : " and gain more than they cost";
    if (!choices.length) choices = distinct.filter((trial) => balance(trial) < 0);
  }

  if (choices.length) {
    const likely = choices.find(({ chance }) => chance === null || chance >= LIKELY);
    const trial = likely ?? least(choices, ({ chance }) => [-chance]);
    const aim = `the baseline's ${subject(held)}`;
    const ending = `${inBrackets(trial.chance)}, with ${changes(trial, baseline, firstCost)}.`;
    if (!likely) return [trial, `It is the likeliest of the shapes that may match ${aim}${among}${ending}`];
    const verb = trial.chance === null ? "seem to match" : trial.chance === 1 ? "match" : "are likely to match";
    const shapes = `the shapes that ${verb} ${aim}${firstCost ? among : ""}`;
    return [trial, `It has the ${bestWord(axes[firstCost])} ${subject(axes[firstCost])} of ${shapes}${ending}`];
  }
  if (stays && !matching.length)
    return [baseline, `Keep the baseline: no other shape is likely to match its ${subject(held)}.`];
  if (stays) {
    const cheapest = `the cheapest has ${changes(matching[0], baseline, 0)}`;
    const none = `no shape that matches its ${subject(held)} is clearly worth the change`;
    return [baseline, `Keep the baseline: ${none}, and ${cheapest}.`];
  }
  const nearest = least(sorted, (trial) => [point(trial)[0]]);
  return [
    nearest,
    `Keep the baseline if its ${subject(held)} matters more than the limits: no shape within them matches it, ` +
      `and this one comes nearest${inBrackets(nearest.chance)}, with ${changes(nearest, baseline, 0)}.`,
  ];
}
