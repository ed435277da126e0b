// What the compiler makes of the model: regions, kernels, and with a profile their times.

const compilation = report.compilation;
const isProfiled = (compilation?.seconds ?? null) !== null;

/** The kernels in running order. Ours are tagged with their positions, as in `K3`. */
const kernels = (compilation?.kernels ?? []).map((row, index) => {
  const tag = row.runner === "irloom" ? `K${index}` : null;
  const members = row.nodes.map((node) => nodeBoxes[node]);
  const title = tag ? `${tag} ${row.name}` : row.name;
  return { ...group("kernel", row, members, nodeBoxes[row.main_node]), tag, title };
});
const regions = report.regions.map((row, index) => {
  const members = row.nodes.map((node) => nodeBoxes[node]);
  return group("region", { ...row, name: `F${index}` }, members);
});
const ownKernels = kernels.filter(({ tag }) => tag);
const steppedSeconds = sum(kernels.map(({ row }) => row.seconds ?? 0));

/** Whether a node stands out as one that is not compiled, when others are. */
const isLeftOut = ({ row }) => Boolean(row?.fallback && report.regions.length);

/** Give each node its kernels, and a `tag` that the nodes which run as one have in common. */
function assignKernels() {
  for (const kernel of kernels) for (const box of kernel.members) box.kernels.push(kernel);
  for (const box of nodeBoxes.filter(({ region }) => region !== null)) {
    box.tag = ownKernels.length ? (kernels[box.row.kernel]?.tag ?? null) : `F${box.region}`;
  }
}

function formatSeconds(seconds) {
  if (!seconds) return "–";
  if (seconds < 0.99995e-3) return `${(seconds * 1e6).toFixed(1)} µs`;
  return seconds < 0.999995 ? `${(seconds * 1e3).toFixed(2)} ms` : `${seconds.toFixed(2)} s`;
}

/** The time of a nested graph is already in its owner's. */
function secondsOf(box) {
  if (box.row) return box.row.seconds ?? 0;
  return sum(box.children.filter((child) => (child.row?.owner ?? null) === null).map(secondsOf));
}

/** The library whose times stand beside ours, if there is one. */
const REFERENCE = compilation?.reference?.replace(/^./, (first) => first.toUpperCase()) ?? null;
const TIME_HEADINGS = [isProfiled && "Time", REFERENCE].filter(Boolean);
const SLOWER = 1.1;

const counted = groupBy(kernels, ({ main }) => main);

/** The reference's time for the work that is counted at a node, which is more than the node's. */
function referenceFor(node) {
  const own = counted.get(node);
  if (own) return sum(own.map(({ row }) => row.reference_seconds ?? 0));
  return node.row.seconds ? node.row.reference_seconds : null;
}

/** The cells under `TIME_HEADINGS`. A time that the reference beats stands out. */
function timeCells({ seconds, reference_seconds: own }, theirs = own) {
  if (!isProfiled) return [];
  const ours = shareCell(formatSeconds(seconds), seconds / steppedSeconds);
  if (!REFERENCE) return [ours];
  const isSlower = theirs > 0 && seconds > theirs * SLOWER;
  const title = isSlower ? `irloom takes ${(seconds / theirs).toFixed(1)} times as long` : "";
  return [ours, html("span", { class: isSlower ? "slower" : "", title }, formatSeconds(theirs))];
}

/** The same for the details. */
const timeFacts = ({ seconds, reference_seconds: own }, theirs = own) => ({
  Time: seconds ? formatSeconds(seconds) : null,
  ...(REFERENCE && theirs && { [REFERENCE]: formatSeconds(theirs) }),
});

/** The cards for the totals. */
function compilerTotals() {
  const saved = sum(report.regions.map((region) => region.saved_bytes));
  const count = exact(report.regions.length);
  if (!compilation) {
    const saving = saved ? `would save ${formatBytes(saved)}` : "";
    return report.regions.length ? [["Fusible regions", count, saving]] : [];
  }
  const { unknown, seconds, reference_seconds: theirs } = compilation;
  if (unknown && !report.regions.length) return [["Compiled regions", "unknown", unknown]];
  const left = nodeBoxes.filter(({ row }) => row.fallback).length;
  const remarks = [
    ownKernels.length && plural(ownKernels.length, "kernel"),
    left && `${plural(left, "node")} left out`,
    unknown && `kernels unknown: ${unknown}`,
  ];
  return [
    ["Compiled regions", count, remarks.filter(Boolean).join("; ")],
    isProfiled && ["Time", formatSeconds(seconds), `${formatSeconds(steppedSeconds)} step by step`],
    REFERENCE && [REFERENCE, formatSeconds(theirs), `${(theirs / seconds).toFixed(2)}× irloom's`],
  ].filter(Boolean);
}

/** A node's name, after its module's unless it says that already. */
function placeOf({ row, scope }) {
  const isPlain = scope.row.kind === "module" && !row.name.includes(scope.row.name);
  return isPlain ? `${scope.row.name}/${row.name}` : row.name;
}

/** A kernel's name, above that of the node which its time is counted at. */
function kernelLink(kernel) {
  const { tag, row, main } = kernel;
  const notes = [!tag && row.runner, row.launches > 1 && `× ${exact(row.launches)}`];
  return [
    boxLink(kernel),
    aside(notes.filter(Boolean).join(" ")),
    main ? html("div", { class: "muted place" }, wrapping(placeOf(main))) : null,
  ];
}

function kernelTable() {
  const rows = isProfiled ? largestFirst(kernels, ({ row }) => row.seconds) : kernels;
  return table(["Kernel", "MACs", "Bytes", ...TIME_HEADINGS], rows, (kernel) => [
    kernelLink(kernel),
    macsCell(kernel.row.macs),
    formatBytes(kernel.row.nbytes),
    ...timeCells(kernel.row),
  ]);
}

function regionTable() {
  const rows = largestFirst(regions, ({ row }) => row.saved_bytes);
  const names = ({ members }) => [...new Set(members.map(({ row }) => row.op))];
  return table(["Region", "Nodes", "Traffic saved"], rows, (region) => [
    [boxLink(region), aside(names(region).join(", "))],
    exact(region.members.length),
    formatBytes(region.row.saved_bytes),
  ]);
}

/** A kernel in the details of one of its nodes, or of its region. */
function describeKernel(kernel) {
  const { tag, row, members } = kernel;
  const facts = [
    !tag && row.runner,
    plural(members.length, "node"),
    row.macs ? `${formatCount(row.macs)} MACs` : null,
    row.nbytes === null ? null : formatBytes(row.nbytes),
    isProfiled ? formatSeconds(row.seconds) : null,
  ];
  return [boxLink(kernel), muted(facts.filter(Boolean).join(" · "))];
}

const kernelsOf = ({ members }) => {
  const own = new Set(members.flatMap((node) => node.kernels));
  return kernels.filter((kernel) => own.has(kernel));
};

function showLegend() {
  if (compilation) byId("fusible-key").lastChild.replaceWith("compiled");
  byId("fusible-key").hidden = !report.regions.length;
  byId("fallback-key").hidden = !nodeBoxes.some(isLeftOut);
}
