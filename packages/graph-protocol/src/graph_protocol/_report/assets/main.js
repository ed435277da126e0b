// Totals and cost tables, and the start of everything.

function showTotals() {
  const saved = sum(report.regions.map((region) => region.saved_bytes));
  const total = (name, key, format, unit) => [
    name,
    format(report[key]),
    report[key] === null ? report.unknown[key] : plural(report[key], unit),
  ];
  const cards = [
    total("MACs", "macs", formatCount, "MAC"),
    total("Parameters", "parameter_bytes", formatBytes, "byte"),
    total("Peak memory", "peak_bytes", formatBytes, "byte"),
  ];
  if (report.regions.length) {
    const saving = saved ? `would save ${formatBytes(saved)}` : "";
    cards.push(["Fusible regions", exact(report.regions.length), saving]);
  }
  const draw = ([name, figure, remark]) =>
    html(
      "div",
      {},
      html("dt", {}, name),
      html("dd", { class: "figure" }, figure),
      html("dd", { class: "muted" }, remark ?? ""),
    );
  byId("totals").append(...cards.map(draw));
  const sizes = [plural(nodeBoxes.length, "node"), plural(scopeBoxes.length, "scope")];
  byId("subtitle").append(["irloom report", report.format.toUpperCase(), ...sizes].join(" · "));
}

/** The shapes, values and sizes that the figures hold for. */
function showGiven() {
  const draw = (given) => html("code", {}, `${given.name} ${tensorText(given)}`);
  if (report.given.length) fill(byId("given"), {}, [muted("Given"), report.given.map(draw)]);
}

const idleMark = (box) => isIdle(box) && aside("does not run");

/** A count with a bar for its share of the model's. What is `idle` has no share. */
function macsCell(macs, idle = false) {
  const percent = report.macs && !idle ? Math.min((100 * macs) / report.macs, 100) : 0;
  const bar = html("i", { class: "share", style: `--share: ${percent}%` });
  return html(
    "span",
    { class: idle ? "idle" : "", title: percent ? `${percent.toFixed(1)}% of the model` : "" },
    formatCount(macs),
    bar,
  );
}

/** The scopes that hold most of the model, which say little until they are opened. */
const wrappers = () => scopeBoxes.filter((scope) => scope.size > root.size * 0.9);

/** The scopes as a tree whose rows open and close. */
function scopeTable(opened = new Set([root, ...wrappers()]), minRows = 0) {
  const rows = [];
  const visit = (scope, depth) => {
    rows.push({ scope, depth });
    if (opened.has(scope)) scope.subscopes.forEach((inner) => visit(inner, depth + 1));
  };
  visit(root, 0);
  const flip = (scope) => {
    if (!opened.delete(scope)) opened.add(scope);
    // As many rows as before, so that the row just clicked stays on the page.
    const shown = element.querySelectorAll("tbody tr").length;
    const redrawn = scopeTable(opened, shown);
    element.replaceWith(redrawn);
    const row = redrawn.querySelectorAll("tbody tr")[rows.findIndex((each) => each.scope === scope)];
    row.querySelector(".twist").focus({ preventScroll: true });
  };
  const element = table(
    ["Scope", "MACs", "Parameters", "Peak"],
    rows,
    ({ scope, depth }) => [
      html(
        "span",
        { class: "tree", style: `padding-left: ${Math.min(depth, 10) * 12}px` },
        twist(scope, opened.has(scope), () => flip(scope)),
        html(
          "span",
          {},
          boxLink(scope, relativeName(scope.row.name, depth > 1 ? scope.scope.row.name : "")),
          isNested(scope) && aside(scopeKind(scope.row)),
          scope.scope?.idle ? idleMark(scope) : null,
        ),
      ),
      macsCell(scope.macs, scope.idle),
      formatBytes(scope.row.parameter_bytes ?? null),
      formatBytes(scope.row.peak_bytes ?? null),
    ],
    minRows,
  );
  return element;
}

function twist(scope, open, onclick) {
  if (!scope.subscopes.length) return html("span", { class: "twist" });
  const attributes = {
    class: "twist",
    "aria-label": `Scopes in ${scope.row.name}`,
    "aria-expanded": open,
  };
  return html("button", { ...attributes, onclick }, open ? "▾" : "▸");
}

function operatorTable() {
  const byCount = largestFirst(operatorTotals(), (row) => row.count);
  const rows = largestFirst(byCount, (row) => (row.count ? row.macs : -2));
  return table(["Operator", "Nodes", "MACs"], rows, ({ op, count, idle, macs, estimated }) => [
    [wrapping(op), idle > 0 && aside(`and ${exact(idle)} not run`)],
    exact(count),
    [estimated && "≈ ", macsCell(macs)],
  ]);
}

function nodeTable() {
  return table(
    ["Node", "MACs", "Parameters", "Live"],
    largestFirst(nodeBoxes, (node) => (isIdle(node) ? -2 : node.macs)),
    (node) => [
      [boxLink(node), aside(node.row.op), idleMark(node)],
      macsCell(node.macs, isIdle(node)),
      formatBytes(node.row.parameter_bytes),
      formatBytes(node.row.live_bytes),
    ],
  );
}

const weightTable = () =>
  tensorTable(
    "Weight",
    largestFirst(report.weights, (weight) => weight.nbytes),
  );

function regionTable() {
  const regions = largestFirst([...report.regions.entries()], ([, region]) => region.saved_bytes);
  const operators = (region) => [...new Set(region.nodes.map((node) => report.nodes[node].op))];
  return table(["Region", "Nodes", "Traffic saved"], regions, ([index, region]) => [
    [link(`F${index}`, () => revealRegion(region)), aside(operators(region).join(", "))],
    exact(region.nodes.length),
    formatBytes(region.saved_bytes),
  ]);
}

function showCosts() {
  const tables = {
    Scopes: scopeTable,
    Operators: operatorTable,
    Nodes: nodeTable,
    ...(report.weights.length && { Weights: weightTable }),
    ...(report.regions.length && { Regions: regionTable }),
  };
  const show = (name) => {
    for (const tab of byId("tabs").children)
      tab.setAttribute("aria-selected", tab.textContent === name);
    byId("cost-table").replaceChildren(tables[name]());
  };
  const tab = (name) => html("button", { role: "tab", onclick: () => show(name) }, name);
  byId("tabs").append(...Object.keys(tables).map(tab));
  show(root.subscopes.length ? "Scopes" : "Operators");
}

function showInterface() {
  const outputs = tensorBoxes.filter((box) => box.kind === "output" && box.scope === root);
  const boxes = new Map(outputs.map((box) => [box.row, box]));
  byId("interface").append(
    tensorTable("Input", report.inputs),
    tensorTable("Output", report.outputs, (tensor) => boxes.get(tensor)),
  );
}

buildOutline();
showTotals();
showGiven();
showCosts();
showMemory();
showFindings();
showInterface();
showGraph();
