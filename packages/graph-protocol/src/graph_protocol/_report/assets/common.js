// The report, and the means to show parts of it. Text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const PAGE_ROWS = 100;
const FIRST_ITEMS = 8;

/** An element. Attributes named `on...` are listeners; null and false children are left out. */
function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(3)) {
    if (child !== null && child !== false) element.append(child);
  }
  return element;
}

const classes = (...names) => names.filter(Boolean).join(" ");
const muted = (text) => html("span", { class: "muted" }, text);
const aside = (text) => [" ", muted(text)];
const empty = (text) => html("p", { class: "empty" }, text);
const link = (text, onclick, title = text) =>
  html("button", { class: "link", title, "aria-label": title, onclick }, wrapping(text));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const exact = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;

/** A sum, which is unknown if one of its terms is. */
const sum = (terms) => (terms.includes(null) ? null : terms.reduce((a, b) => a + b, 0));

/** A sorted copy, largest first and unknown last. */
const largestFirst = (rows, key) =>
  [...rows].sort((a, b) => (key(b) ?? -1) - (key(a) ?? -1) || 0);

function groupBy(rows, key) {
  const groups = new Map();
  for (const row of rows) {
    if (!groups.has(key(row))) groups.set(key(row), []);
    groups.get(key(row)).push(row);
  }
  return groups;
}

function scaled(count, base, units) {
  if (count === null) return "unknown";
  let power = 0;
  while (power < units.length - 1 && count / base ** power >= base - 0.005) power++;
  return `${(count / base ** power).toFixed(power ? 2 : 0)} ${units[power]}`.trim();
}

const formatBytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const formatCount = (count) => scaled(count, 1000, ["", "k", "M", "G", "T", "P"]);

/** A cost in terms of named dimensions, which wraps between its factors. */
function formulaText(text) {
  const factors = shorten(text, 600).split(/(?<=[^*]\*)(?!\*)/);
  const parts = factors.flatMap((factor) => [factor, html("wbr", {})]);
  return html("code", { class: "formula", title: text }, parts);
}

/** The formula for a row's field if it has one, and otherwise what `show` makes of the number. */
const amount = (row, key, show) =>
  row.formulas[key] ? formulaText(row.formulas[key]) : show(row[key] ?? null);

function shorten(text, limit) {
  const characters = [...text];
  if (characters.length <= limit) return text;
  const head = Math.floor(limit / 3);
  return [...characters.slice(0, head), "…", ...characters.slice(head + 1 - limit)].join("");
}

function tensorType({ dtype, shape }) {
  return (dtype ?? "?") + (shape ? `[${shape.map((size) => size ?? "?").join(", ")}]` : "");
}

/** A tensor's type, and its value if that is known. A named dimension has only a value. */
function tensorText(tensor) {
  const type = (tensor.dtype || tensor.shape || !tensor.contents) && tensorType(tensor);
  return [type, tensor.contents && `= ${tensor.contents}`].filter(Boolean).join(" ");
}

function scopeKind({ kind, taken, iterations, formulas }) {
  if (formulas.iterations) return `loop, ${shorten(formulas.iterations, 40)} iterations`;
  if (kind === "branch")
    return `branch, ${taken === null ? "undecided" : taken ? "taken" : "not taken"}`;
  return kind === "loop" && iterations !== null ? `loop, ${plural(iterations, "iteration")}` : kind;
}

/** A text that ends in a list, such as `pads = [0, 1]`. A long list has a button for its rest. */
function expandable(text) {
  const items = text.endsWith("]") ? text.split(", ") : [];
  const start = items.findLastIndex((item) => item.includes("= ["));
  const shown = Math.max(start, 0) + FIRST_ITEMS;
  if (items.length <= shown) return text;
  const onclick = () => {
    element.replaceChildren(text);
    element.focus({ preventScroll: true });
  };
  const more = html("button", { class: "expand", onclick }, `${exact(items.length - shown)} more`);
  const element = html("span", { tabindex: -1 }, items.slice(0, shown).join(", "), ", ", more, "]");
  return element;
}

/** Draw `rows` into `container`, at first so many, and return the button that adds a page. */
function paginate(container, rows, draw, first = PAGE_ROWS) {
  let shown = 0;
  const button = html("button", { class: "more", onclick: () => show(PAGE_ROWS) });
  function show(count) {
    container.append(...rows.slice(shown, (shown += count)).map(draw));
    button.hidden = shown >= rows.length;
    button.textContent = button.hidden ? "" : `Show more (${exact(rows.length - shown)} left)`;
  }
  show(first);
  return button;
}

function list(rows, draw) {
  const container = html("div", {});
  return html("div", {}, container, paginate(container, rows, draw));
}

const tableRow = (cells) =>
  html(
    "tr",
    {},
    cells.map((cell) => html("td", {}, cell)),
  );

/** A table whose `cells(row)` lie under `headings`. The first column takes the spare width. */
function table(headings, rows, cells, first = PAGE_ROWS) {
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      headings.map((text) => html("th", {}, text)),
    ),
  );
  const body = html("tbody", {});
  const more = paginate(body, rows, (row) => tableRow(cells(row)), first);
  return html("div", {}, html("table", {}, head, body), more);
}

/** A table of tensors. A name leads to the box that `place` gives, by default its definition. */
function tensorTable(heading, tensors, { place = (tensor) => definers.get(tensor.id), first } = {}) {
  const cells = (tensor) => [
    place(tensor) ? boxLink(place(tensor), tensor.name) : wrapping(tensor.name),
    html("code", {}, shorten(tensorType(tensor), 44)),
    formatBytes(tensor.nbytes),
  ];
  return table([heading, "Type", "Size"], tensors, cells, first);
}
