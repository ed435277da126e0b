// What the compiler makes of the model: regions, kernels, and with a profile their times.

const compilation = report.compilation;
const isProfiled = (compilation?.seconds ?? null) !== null;

/** The kernels in running order. Ours are tagged with their positions, as in `K3`. */
const kernels = (compilation?.kernels ?? []).map((row, index) => ({
  row,
  tag: row.runner === "irloom" ? `K${index}` : null,
  boxes: row.nodes.map((node) => nodeBoxes[node]),
}));
const ownKernels = kernels.filter(({ tag }) => tag);
const steppedSeconds = sum(kernels.map(({ row }) => row.seconds ?? 0));

/** Whether a node stands out as one that is not compiled, when others are. */
const isLeftOut = ({ row }) => Boolean(row?.fallback && report.regions.length);

/** Give each node its kernels, and a `tag` that the nodes which run as one have in common. */
function assignKernels() {
  for (const kernel of kernels) for (const box of kernel.boxes) box.kernels.push(kernel);
  for (const box of nodeBoxes.filter(({ region }) => region !== null)) {
    box.tag = ownKernels.length ? (kernels[box.row.kernel]?.tag ?? null) : `F${box.region}`;
  }
}

function formatSeconds(seconds) {
  if (!seconds) return "–";
  if (seconds < 0.99995e-3) return `${(seconds * 1e6).toFixed(1)} µs`;
  return seconds < 0.999995 ? `${(seconds * 1e3).toFixed(2)} ms` : `${seconds.toFixed(2)} s`;
}

const secondsOf = (box) => (box.row ? (box.row.seconds ?? 0) : sum(box.children.map(secondsOf)));
const timeCell = (seconds) => shareCell(formatSeconds(seconds), seconds / steppedSeconds);

/** The last column of a table, if there is a profile. */
const timed = (cell) => (isProfiled ? [cell] : []);

/** The cards for the totals. */
function compilerTotals() {
  const saved = sum(report.regions.map((region) => region.saved_bytes));
  const count = exact(report.regions.length);
  if (!compilation) {
    const saving = saved ? `would save ${formatBytes(saved)}` : "";
    return report.regions.length ? [["Fusible regions", count, saving]] : [];
  }
  const { unknown, seconds } = compilation;
  if (unknown && !report.regions.length) return [["Compiled regions", "unknown", unknown]];
  const left = nodeBoxes.filter(({ row }) => row.fallback).length;
  const remarks = [
    ownKernels.length && plural(ownKernels.length, "kernel"),
    left && `${plural(left, "node")} left out`,
    unknown && `kernels unknown: ${unknown}`,
  ];
  return [
    ["Compiled regions", count, remarks.filter(Boolean).join("; ")],
    ...timed(["Time", formatSeconds(seconds), `${formatSeconds(steppedSeconds)} step by step`]),
  ];
}

/** A node's name, after its module's unless it says that already. */
function placeOf({ row, scope }) {
  const isPlain = scope.row.kind === "module" && !row.name.includes(scope.row.name);
  return isPlain ? `${scope.row.name}/${row.name}` : row.name;
}

/** A kernel's name. It leads to the node that its time is counted at. */
function kernelLink({ tag, row, boxes }) {
  const main = nodeBoxes[row.main_node];
  const text = tag ? `${tag} ${row.name}` : row.name;
  const notes = [!tag && row.runner, row.launches > 1 && `× ${exact(row.launches)}`];
  return [
    main ? link(text, () => reveal(main, boxes.slice(0, MAX_CHILDREN))) : wrapping(text),
    aside(notes.filter(Boolean).join(" ")),
    main ? html("div", { class: "muted place" }, wrapping(placeOf(main))) : null,
  ];
}

function kernelTable() {
  const rows = isProfiled ? largestFirst(kernels, ({ row }) => row.seconds) : kernels;
  return table(["Kernel", "MACs", "Bytes", ...timed("Time")], rows, (kernel) => [
    kernelLink(kernel),
    macsCell(kernel.row.macs),
    formatBytes(kernel.row.nbytes),
    ...timed(timeCell(kernel.row.seconds)),
  ]);
}

function regionTable() {
  const regions = largestFirst([...report.regions.entries()], ([, region]) => region.saved_bytes);
  const operators = (region) => [...new Set(region.nodes.map((node) => report.nodes[node].op))];
  return table(["Region", "Nodes", "Traffic saved"], regions, ([index, region]) => [
    [link(`F${index}`, () => revealRegion(region)), aside(operators(region).join(", "))],
    exact(region.nodes.length),
    formatBytes(region.saved_bytes),
  ]);
}

/** A kernel in the details of one of its nodes. */
function describeKernel({ tag, row, boxes }) {
  const facts = [
    plural(boxes.length, "node"),
    row.macs ? `${formatCount(row.macs)} MACs` : null,
    row.nbytes === null ? null : formatBytes(row.nbytes),
    isProfiled ? formatSeconds(row.seconds) : null,
  ];
  return [
    html("span", {}, wrapping(`${tag ?? row.runner} ${row.name}`)),
    muted(facts.filter(Boolean).join(" · ")),
  ];
}

function showLegend() {
  if (compilation) byId("fusible-key").lastChild.replaceWith("compiled");
  byId("fusible-key").hidden = !report.regions.length;
  byId("fallback-key").hidden = !nodeBoxes.some(isLeftOut);
}
