// Totals and cost tables, and the start of everything.

function showTotals() {
  const total = (name, key, format, unit) => [
    name,
    report.formulas[key] ? "symbolic" : format(report[key]),
    amount(report, key, (count) => (count === null ? report.unknown[key] : plural(count, unit))),
  ];
  const cards = [
    total("MACs", "macs", formatCount, "MAC"),
    total("Parameters", "parameter_bytes", formatBytes, "byte"),
    total("Peak memory", "peak_bytes", formatBytes, "byte"),
    ...compilerTotals(),
  ];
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
  const draw = (given) => html("code", {}, expandable(`${given.name} ${tensorText(given)}`));
  if (report.given.length) fill(byId("given"), {}, [muted("Given"), report.given.map(draw)]);
}

const idleMark = (box) => isIdle(box) && aside("does not run");

/** A figure with a bar for its `share` of the model's. */
function shareCell(text, share, idle = false) {
  const percent = Math.min(100 * share || 0, 100);
  const bar = html("i", { class: "share", style: `--share: ${percent}%` });
  const title = percent ? `${percent.toFixed(1)}% of the model` : "";
  return html("span", { class: idle ? "idle" : "", title }, text, bar);
}

/** What is `idle` has no share. With a profile, the bars show time instead. */
function macsCell(macs, idle = false) {
  if (isProfiled) return html("span", { class: idle ? "idle" : "" }, formatCount(macs));
  return shareCell(formatCount(macs), report.macs && !idle ? macs / report.macs : 0, idle);
}

/** The scopes as a tree whose rows open and close. */
function scopeTable(opened = new Set([root, ...scopeBoxes.filter(isWrapper)]), first = PAGE_ROWS) {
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
    const redrawn = scopeTable(opened, Math.max(shown, PAGE_ROWS));
    element.replaceWith(redrawn);
    const row = redrawn.querySelectorAll("tbody tr")[rows.findIndex((each) => each.scope === scope)];
    row.querySelector(".twist").focus({ preventScroll: true });
  };
  const element = table(
    ["Scope", "MACs", "Parameters", "Peak", ...TIME_HEADINGS],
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
      amount(scope.row, "macs", (macs) => macsCell(macs, scope.idle)),
      formatBytes(scope.row.parameter_bytes ?? null),
      html(
        "span",
        { class: scope.idle ? "idle" : "" },
        scope.row.formulas.peak_bytes ? "symbolic" : formatBytes(scope.row.peak_bytes ?? null),
      ),
      ...timeCells(scope.row),
    ],
    first,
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
  const byCount = largestFirst(operators, ({ row }) => row.count);
  const cost = (row) => (isProfiled ? row.seconds : row.formula ? Infinity : row.macs);
  const rows = largestFirst(byCount, ({ row }) => (row.count ? cost(row) : -2));
  return table(["Operator", "Nodes", "MACs", ...TIME_HEADINGS], rows, (operator) => {
    const { count, idle, macs, formula, estimated } = operator.row;
    return [
      [boxLink(operator), idle > 0 && aside(`and ${exact(idle)} not run`)],
      exact(count),
      formula ? formulaText(formula) : [estimated && "≈ ", macsCell(macs)],
      ...timeCells(operator.row),
    ];
  });
}

function nodeTable() {
  const cost = ({ row }) => (isProfiled ? row.seconds : row.formulas.macs ? Infinity : row.macs);
  return table(
    ["Node", "MACs", "Parameters", "Live", ...TIME_HEADINGS],
    largestFirst(nodeBoxes, (node) => (isIdle(node) ? -2 : cost(node))),
    (node) => [
      [boxLink(node), aside(node.row.op), idleMark(node)],
      amount(node.row, "macs", (macs) => macsCell(macs, isIdle(node))),
      formatBytes(node.row.parameter_bytes),
      formatBytes(node.row.live_bytes),
      ...timeCells(node.row, referenceFor(node)),
    ],
  );
}

const weightTable = () =>
  tensorTable(
    "Weight",
    largestFirst(report.weights, (weight) => weight.nbytes),
  );

function showCosts() {
  const tables = {
    Scopes: scopeTable,
    Operators: operatorTable,
    Nodes: nodeTable,
    ...(report.weights.length && { Weights: weightTable }),
    ...(report.regions.length && { Regions: regionTable }),
    ...(kernels.length && { Kernels: kernelTable }),
  };
  const show = (name) => {
    for (const tab of byId("tabs").children)
      tab.setAttribute("aria-selected", tab.textContent === name);
    byId("cost-table").replaceChildren(tables[name]());
    byId("cost-table").scrollTo(0, 0);
  };
  const tab = (name) => html("button", { role: "tab", onclick: () => show(name) }, name);
  byId("tabs").append(...Object.keys(tables).map(tab));
  show(isProfiled && kernels.length ? "Kernels" : root.subscopes.length ? "Scopes" : "Operators");
}

function showInterface() {
  const outputs = tensorBoxes.filter((box) => box.kind === "output" && box.scope === root);
  const boxes = new Map(outputs.map((box) => [box.row, box]));
  byId("interface").append(
    tensorTable("Input", report.inputs),
    tensorTable("Output", report.outputs, { place: (tensor) => boxes.get(tensor) }),
  );
}

buildOutline();
assignKernels();
assignOperators();
showTotals();
showGiven();
showCosts();
showMemory();
showFindings();
showInterface();
showLegend();
showGraph();
