// The panel that describes the selected box. Facts that are null or undefined are left out.

const FACTS = {
  node: ({ row, region }) => ({
    Operator: row.op,
    Scope: boxLink(scopeBoxes[row.scope]),
    Device: row.device,
    MACs: row.macs === null ? "unknown" : exact(row.macs),
    Parameters: formatBytes(row.parameter_bytes),
    "Live memory": formatBytes(row.live_bytes),
    "Fusible region": region === null ? null : describeRegion(region),
    Note: row.note,
    Unknown: row.unknown,
  }),
  scope: ({ row, size }) => ({
    Kind: scopeKind(row),
    "Run by": row.owner === null ? null : boxLink(nodeBoxes[row.owner]),
    Nodes: exact(size),
    MACs: row.macs === null ? "unknown" : exact(row.macs),
    Parameters: formatBytes(row.parameter_bytes ?? null),
    "Peak memory": formatBytes(row.peak_bytes ?? null),
    Note: row.note,
    Unknown: row.unknown,
  }),
  fold: ({ size, first, last, macs }) => ({
    Nodes: exact(size),
    From: boxLink(nodeBoxes[first]),
    To: boxLink(nodeBoxes[last]),
    MACs: macs === null ? "unknown" : exact(macs),
  }),
};

function describeRegion(index) {
  const { nodes, saved_bytes: saved } = report.regions[index];
  const saving = saved === null ? "" : `, saves ${formatBytes(saved)}`;
  return `F${index}: ${plural(nodes.length, "node")}${saving}`;
}

function showDetails(box) {
  const panel = byId("details");
  panel.hidden = box === null;
  panel.replaceChildren();
  if (box === null) return;
  const close = html("button", { "aria-label": "Close", onclick: () => select(null) }, "×");
  const facts = Object.entries(FACTS[box.kind](box))
    .filter(([, value]) => (value ?? null) !== null)
    .map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  fill(panel, {}, [
    html("div", { class: "heading" }, html("h3", {}, boxName(box)), close),
    html("dl", {}, facts),
    box.kind === "node" && nodeDetails(box),
    isNested(box) && neighbours("Captures", capturesOf(box), (edge) => edge.source),
  ]);
}

function nodeDetails({ row, incoming, outgoing, findings }) {
  const output = (tensor) => [tensor.name, html("code", {}, shorten(tensorType(tensor), 24))];
  return [
    row.outputs.length > 0 && table(["Outputs", ""], row.outputs, output),
    neighbours("Depends on", incoming, (edge) => edge.source),
    neighbours("Used by", outgoing, (edge) => edge.target),
    list(findings, drawFinding),
  ];
}

function neighbours(heading, edges, otherEnd) {
  const remark = ({ kind, value, source }) =>
    [value !== source.row.name && value, kind !== "data" && kind].filter(Boolean).join(", ");
  const cells = (edge) => [boxLink(otherEnd(edge)), muted(shorten(remark(edge), 20))];
  return edges.length > 0 && table([heading, ""], edges, cells);
}

function capturesOf(scope) {
  const inside = (box) => ancestry(box).includes(scope);
  return links.filter(
    ({ kind, source, target }) => kind === "capture" && inside(target) && !inside(source),
  );
}

function drawFinding({ severity, code, message, location, remedy }) {
  const node = nodeAt(location);
  return html(
    "div",
    { class: `finding ${severity}` },
    html("b", {}, severity),
    html("code", { class: "muted" }, code),
    node ? link(location, () => reveal(node)) : location,
    html("p", {}, message),
    remedy !== null && html("p", { class: "muted" }, remedy),
  );
}
