// Findings, and the node or scope that each one's location names.

const namesakes = groupBy([...nodeBoxes, ...scopeBoxes], (box) => box.row.name);
const findingPlaces = new Map();

/** `box`, the graph that it is in, the node that runs that graph, and so on outwards. */
function* callChain(box) {
  for (let step = box; step; ) {
    yield step;
    const owner = step.kind === "scope" && nodeBoxes[step.row.owner];
    step = owner || step.scope?.graph;
  }
}

/** Whether `location` is a path to `box`. It may leave out steps, or follow a `file:`. */
function isPathTo(box, location) {
  let rest = location;
  for (const { row } of callChain(box)) {
    if (!rest.endsWith(row.name)) continue;
    const before = rest.slice(0, rest.length - row.name.length);
    if (/^$|[: ]$/.test(before)) return true;
    if (before.endsWith("/")) rest = before.slice(0, -1);
  }
  return false;
}

/** The box at `location`, or else the nearest that it lies in. Names may hold slashes. */
function boxAt(location) {
  for (let path = location; path; path = path.slice(0, Math.max(path.lastIndexOf("/"), 0))) {
    const names = [...path.matchAll(/^|(?<=[/: ])/g)].map(({ index }) => path.slice(index));
    const named = names.flatMap((name) => namesakes.get(name) ?? []);
    const found = named.filter((box) => isPathTo(box, path));
    // Fewest steps left out, and a node rather than the module of the same name.
    const distance = (box) => [...callChain(box)].length + (box.row.kind === "module" ? 0.5 : 0);
    const [best, ...others] = found.sort((a, b) => distance(a) - distance(b));
    if (!best) continue;
    const isTwin = (box) => box.kind === "node" && box.scope.graph === best.scope?.graph;
    return best.kind === "node" && others.some(isTwin) ? best.scope.graph : best;
  }
  return root;
}

/** A finding about a tensor that no node computes lies at its graph, and quotes the tensor first. */
function placeOfFinding({ location, message }, tensors) {
  const place = boxAt(location);
  if (place.kind !== "scope") return place;
  const [, single, double] = message.match(/'([^']*)'|"([^"]*)"/) ?? [];
  const named = tensors.get(single ?? double) ?? [];
  const own = named.filter(({ kind, scope }) => scope === place || kind === "weight");
  const [best] = largestFirst(own, ({ scope }) => Number(scope === place));
  return best ?? place;
}

function drawFinding(finding) {
  const { severity, code, message, location, remedy } = finding;
  return html(
    "div",
    { class: `finding ${severity}` },
    html("b", {}, severity),
    html("code", { class: "muted" }, code),
    link(location, () => reveal(findingPlaces.get(finding))),
    html("p", {}, message),
    remedy !== null && html("p", { class: "muted" }, remedy),
  );
}

/** Count and list the findings, and flag their boxes and the groups around those. */
function showFindings() {
  const findings = largestFirst(report.findings, (finding) => Number(finding.severity === "error"));
  const tensors = groupBy(tensorBoxes, (box) => box.row.name);
  for (const finding of findings) {
    const place = placeOfFinding(finding, tensors);
    findingPlaces.set(finding, place);
    place.findings.push(finding);
    for (const box of ancestry(drawnAs(place))) box.severity ??= finding.severity;
  }
  const counts = [...groupBy(findings, (finding) => finding.severity)];
  const describe = ([severity, group]) => plural(group.length, severity);
  const onclick = () => byId("findings").querySelector("button").focus();
  byId("verdict").append(
    ...counts.map((count) => html("button", { class: count[0], onclick }, describe(count))),
  );
  byId("finding-count").append(counts.map(describe).join(", "));
  byId("findings").append(findings.length ? list(findings, drawFinding) : empty("No findings."));
}
