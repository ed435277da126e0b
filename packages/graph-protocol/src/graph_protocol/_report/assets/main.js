// Totals, cost tables and findings, and the start of everything.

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

function macsCell(macs) {
  const percent = report.macs ? Math.min((100 * macs) / report.macs, 100) : 0;
  const bar = html("i", { class: "share", style: `--share: ${percent}%` });
  return html(
    "span",
    { title: percent ? `${percent.toFixed(1)}% of the model` : "" },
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
    element.replaceWith(scopeTable(opened, shown));
  };
  const element = table(
    ["Scope", "MACs", "Parameters", "Peak"],
    rows,
    ({ scope, depth }) => [
      html(
        "span",
        { style: `padding-left: ${depth * 14}px` },
        twist(scope, opened.has(scope), () => flip(scope)),
        boxLink(scope),
        isNested(scope) && muted(scopeKind(scope.row)),
      ),
      macsCell(scope.macs),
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

/** Nested graphs count under the operator that runs them, so the rows add up to the total. */
function operatorTable() {
  const outer = report.nodes.filter((node) => !scopeBoxes[node.scope].ownedByNode);
  const rows = [...groupBy(outer, (node) => node.op)].map(([op, nodes]) => ({
    op,
    count: nodes.length,
    macs: sum(nodes.map((node) => node.macs)),
  }));
  const sorted = largestFirst(
    largestFirst(rows, (row) => row.count),
    (row) => row.macs,
  );
  return table(["Operator", "Nodes", "MACs"], sorted, (row) => [
    row.op,
    exact(row.count),
    macsCell(row.macs),
  ]);
}

function nodeTable() {
  return table(
    ["Node", "MACs", "Parameters", "Live"],
    largestFirst(nodeBoxes, (node) => node.macs),
    (node) => [
      [boxLink(node), muted(node.row.op)],
      macsCell(node.macs),
      formatBytes(node.row.parameter_bytes),
      formatBytes(node.row.live_bytes),
    ],
  );
}

function regionTable() {
  const regions = largestFirst([...report.regions.entries()], ([, region]) => region.saved_bytes);
  const operators = (region) => [...new Set(region.nodes.map((node) => report.nodes[node].op))];
  return table(["Region", "Nodes", "Traffic saved"], regions, ([index, region]) => [
    [link(`F${index}`, () => revealRegion(region)), muted(operators(region).join(", "))],
    exact(region.nodes.length),
    formatBytes(region.saved_bytes),
  ]);
}

function showCosts() {
  const tables = {
    Scopes: scopeTable,
    Operators: operatorTable,
    Nodes: nodeTable,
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

/** List the findings, and flag their nodes and the groups around those. */
function showFindings() {
  const findings = largestFirst(report.findings, (finding) => Number(finding.severity === "error"));
  for (const finding of findings) {
    const node = nodeAt(finding.location);
    node?.findings.push(finding);
    for (const box of ancestry(node)) box.severity ??= finding.severity;
  }
  const counts = [...groupBy(findings, (finding) => finding.severity)];
  byId("finding-count").append(
    counts.map(([kind, group]) => plural(group.length, kind)).join(", "),
  );
  byId("findings").append(findings.length ? list(findings, drawFinding) : empty("No findings."));
}

buildOutline();
showTotals();
showCosts();
showMemory();
showFindings();
byId("interface").append(
  tensorTable("Input", report.inputs),
  tensorTable("Output", report.outputs),
);
showGraph();
