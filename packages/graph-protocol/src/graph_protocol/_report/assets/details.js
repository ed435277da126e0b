// The panel that describes the selected box. Facts that are null or undefined are left out.

const exactMacs = (macs) => (macs === null ? "unknown" : exact(macs));

const tensorFacts = ({ kind, row, scope }) => ({
  Kind: kind,
  Graph: kind === "weight" ? null : boxLink(scope),
  Type: tensorType(row),
  Size: formatBytes(row.nbytes),
  Value: row.contents && expandable(row.contents),
});

const FACTS = {
  input: tensorFacts,
  output: tensorFacts,
  weight: tensorFacts,
  node: (node, { row, scope, region, operator } = node) => ({
    Operator: boxLink(operator),
    Scope: boxLink(scope),
    Device: row.device,
    MACs: amount(row, "macs", exactMacs),
    Parameters: formatBytes(row.parameter_bytes),
    "Live memory": scope.idle ? null : formatBytes(row.live_bytes),
    ...timeFacts(row, referenceFor(node) ?? row.reference_seconds),
    Region: region === null ? null : describeRegion(regions[region]),
    "Not compiled": row.fallback,
    Note: row.note,
    Unknown: row.unknown,
  }),
  scope: ({ row, scope, nodeCount }) => ({
    Kind: scopeKind(row),
    In: scope && boxLink(scope),
    "Run by": row.owner === null ? null : boxLink(nodeBoxes[row.owner]),
    Nodes: exact(nodeCount),
    MACs: amount(row, "macs", exactMacs),
    Parameters: formatBytes(row.parameter_bytes ?? null),
    "Peak memory": amount(row, "peak_bytes", formatBytes),
    ...timeFacts(row),
    [row.kind === "module" ? "Class" : "Note"]: row.note,
    Unknown: row.unknown,
  }),
  fold: ({ size, first, last, macs }) => ({
    Nodes: exact(size),
    From: size ? boxLink(nodeBoxes[first]) : null,
    To: size ? boxLink(nodeBoxes[last]) : null,
    MACs: exactMacs(macs),
  }),
  kernel: ({ row, main }) => ({
    Kind: row.runner === "irloom" ? "kernel" : `operator of ${row.runner}`,
    "Counted at": main && boxLink(main),
    Region: (main?.region ?? null) === null ? null : describeRegion(regions[main.region]),
    MACs: exactMacs(row.macs),
    "Reads and writes": formatBytes(row.nbytes),
    Launches: row.launches && exact(row.launches),
    ...timeFacts(row),
  }),
  region: (region) => {
    const total = (key) => sum(kernelsOf(region).map(({ row }) => row[key] ?? 0));
    const innermost = region.members.filter((node) => !isIdle(node) && !isOwner(node));
    return {
      Kind: compilation ? "compiled region" : "fusible region",
      MACs: exactMacs(sum(innermost.map((node) => node.macs))),
      "Traffic saved": formatBytes(region.row.saved_bytes),
      ...timeFacts({ seconds: total("seconds"), reference_seconds: total("reference_seconds") }),
    };
  },
  operator: ({ row }) => ({
    Kind: "operator",
    MACs: row.formula ? formulaText(row.formula) : [row.estimated && "≈ ", exactMacs(row.macs)],
    ...timeFacts(row),
  }),
};

const owners = new Set(scopeBoxes.map(({ row }) => nodeBoxes[row.owner]));
const isOwner = (node) => owners.has(node);

function describeRegion(region) {
  const saved = region.row.saved_bytes;
  const saving = !saved ? "" : `, saves ${formatBytes(saved)}`;
  return [boxLink(region), `: ${plural(region.members.length, "node")}${saving}`];
}

function showDetails(box) {
  const panel = byId("details");
  panel.hidden = box === null;
  panel.replaceChildren();
  if (box === null) return;
  const close = html("button", { "aria-label": "Close", onclick: () => select(null) }, "×");
  fill(panel, {}, [
    html("div", { class: "heading" }, html("h3", {}, wrapping(boxName(box))), close),
    isIdle(box) && html("p", { class: "empty" }, "This does not run with these inputs."),
    definitions(FACTS[box.kind](box)),
    list(box.findings, drawFinding),
    box.kind === "node" && nodeDetails(box),
    isNested(box) && graphDetails(box),
    isGroup(box) && groupDetails(box),
    box.incoming ? neighbours(box) : null,
  ]);
  panel.scrollTop = 0;
}

function definitions(facts) {
  const known = Object.entries(facts).filter(([, value]) => (value ?? null) !== null);
  const rows = known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  return html("dl", {}, rows);
}

function section(heading, rows, draw) {
  if (!rows.length) return null;
  const title = html("h4", {}, `${heading} (${exact(rows.length)})`);
  const item = (row) => html("div", { class: "item" }, draw(row));
  return html("div", { role: "group", "aria-label": heading }, title, list(rows, item));
}

/** A tensor's name and type. The name leads to its definition, unless that is `here`. */
function describeTensor(tensor, here) {
  if (!tensor.name) return muted("omitted");
  const definer = definers.get(tensor.id) ?? here;
  return [
    definer === here ? html("span", {}, wrapping(tensor.name)) : boxLink(definer, tensor.name),
    html("code", { class: "muted" }, expandable(tensorText(tensor))),
  ];
}

function nodeDetails(node) {
  const { attributes, inputs, outputs } = node.row;
  const attribute = ([name, value]) => [
    html("span", {}, name),
    html("code", {}, expandable(value)),
  ];
  return [
    section("Attributes", Object.entries(attributes), attribute),
    section("Inputs", inputs, (tensor) => describeTensor(tensor, node)),
    section("Outputs", outputs, (tensor) => describeTensor(tensor, node)),
    section("Kernels", node.kernels, describeKernel),
  ];
}

function groupDetails(box) {
  const draw = (node) => {
    const facts = [
      node.row.op,
      isIdle(node) && "does not run",
      node.macs && `${formatCount(node.macs)} MACs`,
      node.row.seconds && formatSeconds(node.row.seconds),
    ];
    return [boxLink(node, placeOf(node)), muted(facts.filter(Boolean).join(" · "))];
  };
  return [
    box.kind === "region" && section("Kernels", kernelsOf(box), describeKernel),
    section("Nodes", box.members, draw),
  ];
}

function graphDetails(graph) {
  const draw = (tensor) => describeTensor(tensor, graph);
  const { inputs, outputs, captures } = graph.row;
  return [
    section("Inputs", inputs, draw),
    section("Outputs", outputs, draw),
    captures.length
      ? section("Captures", captures, draw)
      : section("Captures", capturingEdges(graph), (edge) => boxLink(edge.source)),
  ];
}

/** For a report that has edges but no `captures`: one edge for each value that enters `graph`. */
function capturingEdges(graph) {
  const inside = (box) => [...callChain(box)].includes(graph);
  const entering = links.filter(
    ({ kind, source, target }) => kind === "capture" && inside(target) && !inside(source),
  );
  const byValue = groupBy(entering, ({ source, value }) => `${source.first} ${value}`);
  return [...byValue.values()].map(([edge]) => edge);
}

/** The edges of a box, apart from those that its inputs already show. */
function neighbours({ row, incoming, outgoing }) {
  const shown = new Set(row.inputs?.map((tensor) => definers.get(tensor.id)));
  const others = incoming.filter(({ kind, source }) => kind === "order" || !shown.has(source));
  const describe = (box, { kind }) => [
    boxLink(box),
    muted([box.row.op ?? box.kind, kind !== "data" && kind].filter(Boolean).join(", ")),
  ];
  return [
    section("Depends on", others, (edge) => describe(edge.source, edge)),
    section("Used by", outgoing, (edge) => describe(edge.target, edge)),
  ];
}
