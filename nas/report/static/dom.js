// Building elements. Strings only ever become text nodes or attribute values, never markup.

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

/** Replaces the content. Elements with a `data-key` keep their focus, scroll position and open state. */
export function fill(parent, ...children) {
  const keyed = () => [...parent.querySelectorAll("[data-key]")];
  const stateOf = (node) => [node.open, node.scrollLeft, node === document.activeElement];
  const before = new Map(keyed().map((node) => [node.dataset.key, stateOf(node)]));
  parent.replaceChildren(...present(children));
  for (const node of keyed().filter((node) => before.has(node.dataset.key))) {
    const [open, left, focused] = before.get(node.dataset.key);
    if (open) node.open = true;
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

/** Each column has a `title`, a function that gives its `cell` for a row, and perhaps a `kind`. */
export function table(key, columns, rows, rowKind = () => null) {
  const titles = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", { class: rowKind(row) }, cells(row)));
  return scrolling(key, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)));
}

export function disclosure(key, title, ...children) {
  return h("details", { "data-key": key }, h("summary", { "data-key": `${key} title` }, title), children);
}

export function download(name, text) {
  const url = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}
