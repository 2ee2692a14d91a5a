// Building elements. Strings only ever become text nodes or attribute values, never markup.

// Attributes that the reader changes.
const STATES = new Set(["open", "checked"]);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const describe = (node) =>
  [node.nodeName, ...[...(node.attributes ?? [])].filter(({ name }) => !STATES.has(name)).map(({ name, value }) => name + value)].join();

/** Leaves in place what has not changed, and with it the reader's selection and focus. */
function patch(parent, wanted) {
  const before = [...parent.childNodes];
  wanted.forEach((node, i) => {
    const old = before[i];
    if (!old) parent.append(node);
    else if (old.nodeValue !== node.nodeValue || describe(old) !== describe(node)) old.replaceWith(node);
    else if (old.nodeName === "INPUT") old.checked = node.checked;
    else patch(old, [...node.childNodes]);
  });
  for (const old of before.slice(wanted.length)) old.remove();
}

/** Sets the content. Elements with a `data-key` keep their focus, scroll position and open state if they move. */
export function fill(parent, ...children) {
  const keyed = () => [...parent.querySelectorAll("[data-key]")];
  const stateOf = (node) => [node.open, node.scrollLeft, node === document.activeElement];
  const before = new Map(keyed().map((node) => [node.dataset.key, stateOf(node)]));
  patch(parent, [...h("div", {}, children).childNodes]);
  for (const node of keyed().filter((node) => before.has(node.dataset.key))) {
    const [open, left, focused] = before.get(node.dataset.key);
    if (node.nodeName === "DETAILS") node.open = open;
    if (left) node.scrollLeft = left;
    if (focused) node.focus({ preventScroll: true });
  }
}

export const note = (...text) => h("p", { class: "note" }, text);

export const empty = (...text) => h("p", { class: "empty" }, text);

export const small = (...text) => h("small", {}, text);

export const tag = (text, kind = "") => h("span", { class: `tag ${kind}` }, text);

export const section = (id, title, ...children) => h("section", { id }, h("h2", {}, title), children);

export const scrolling = (key, child) => h("div", { class: "scrolling", "data-key": key }, child);

/** Each column has a `title`, a function that gives its `cell` for a row, and perhaps a `kind`.
 * A narrow window has no header, and shows the `label` of a column in each of its cells.
 */
export function table(key, columns, rows, rowKind = () => null) {
  const titles = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) =>
    columns.map(({ cell, kind, label }) => h("td", { class: kind, "data-label": label }, cell(row)));
  const body = rows.map((row) => h("tr", { class: rowKind(row) }, cells(row)));
  return scrolling(key, h("table", { class: "rows" }, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)));
}

export function disclosure(key, title, ...children) {
  return h("details", { "data-key": key }, h("summary", { "data-key": `${key} title` }, title), children);
}

/** A message as one line with its cause. The rest, such as a traceback, is folded. */
export function folded(key, text) {
  const lines = text.trim().split("\n");
  const start = lines[0].indexOf("Traceback (most recent call last)");
  if (lines.length === 1) return text;
  const cause = start < 0 ? lines[0] : lines[0].slice(0, start) + lines.at(-1);
  return [cause, disclosure(`folded ${key}`, "Details", h("pre", {}, text))];
}

export function download(name, text) {
  const url = URL.createObjectURL(new Blob([text]));
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}
