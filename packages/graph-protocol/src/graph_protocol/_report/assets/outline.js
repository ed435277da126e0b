// The report as a tree of boxes: nodes, scopes, and folds that each stand for a run of siblings.
// No box has more than MAX_CHILDREN children, which is what keeps every layout small.

const MAX_CHILDREN = 64;
const FOLD_SIZE = 32;
const MIN_FOLD_SIZE = 8;
const MAX_INLINED_MODULE = 3;
const FIRST_VIEW_BOXES = 40;

const MAIN_GRAPH = {
  name: report.title,
  kind: "graph",
  parent: null,
  owner: null,
  macs: report.macs,
};

const nodeBoxes = report.nodes.map((row, index) => ({
  kind: "node",
  row,
  first: index,
  last: index,
  size: 1,
  macs: row.macs,
  region: null,
  findings: [],
  incoming: [],
  outgoing: [],
}));
const scopeBoxes = (report.scopes.length ? report.scopes : [MAIN_GRAPH]).map((row) => ({
  kind: "scope",
  row,
  macs: row.macs,
  children: [],
  subscopes: [],
  open: false,
}));
const root = scopeBoxes[0];

/** `{source, target, kind, value}` between boxes. A `result` leads from a graph to its owner. */
const links = report.edges.map((edge) => ({
  ...edge,
  source: nodeBoxes[edge.source],
  target: nodeBoxes[edge.target],
}));

const isNested = (box) => box.kind === "scope" && box !== root && box.row.kind !== "module";

function buildOutline() {
  report.regions.forEach((region, index) => {
    for (const node of region.nodes) nodeBoxes[node].region = index;
  });
  for (const node of nodeBoxes) scopeBoxes[node.row.scope].children.push(node);
  for (const scope of scopeBoxes.slice(1)) {
    const { parent, owner, taken, iterations } = scope.row;
    scopeBoxes[parent].subscopes.push(scope);
    scope.ownedByNode = owner !== null || scopeBoxes[parent].ownedByNode;
    scope.idle = taken === false || iterations === 0 || scopeBoxes[parent].idle;
  }
  // A scope follows its parent in the report, so backwards each is complete before it is needed.
  for (const scope of [...scopeBoxes].reverse()) placeScope(scope);
  for (const edge of links) {
    edge.source.outgoing?.push(edge);
    edge.target.incoming.push(edge);
  }
  openFirstView();
}

function placeScope(scope) {
  // A nested graph comes just before its owner, or a fold could hold both its inputs and its owner.
  const end = (box) => ((box.row.owner ?? null) === null ? box.last : box.row.owner - 0.5);
  adopt(scope, foldSiblings(scope.children.sort((a, b) => end(a) - end(b))));
  if (scope === root || scope.size === 0) return;
  const siblings = scopeBoxes[scope.row.parent].children;
  // A box around each Linear and ReLU would hide more than it shows.
  scope.inlined = !isNested(scope) && !scope.subscopes.length && scope.size <= MAX_INLINED_MODULE;
  siblings.push(...(scope.inlined ? scope.children : [scope]));
  if (scope.row.owner !== null) {
    links.push({ source: scope, target: nodeBoxes[scope.row.owner], kind: "result", value: null });
  }
}

function adopt(group, children) {
  for (const child of children) child.parent = group;
  return Object.assign(group, {
    children,
    size: sum(children.map((child) => child.size)),
    first: Math.min(...children.map((child) => child.first)),
    last: Math.max(...children.map((child) => child.last)),
  });
}

/** At most MAX_CHILDREN boxes for `boxes`. Runs of plain nodes go first, so that scopes show. */
function foldSiblings(boxes) {
  const hasScopes = boxes.some((box) => box.kind === "scope");
  if (boxes.length <= (hasScopes ? FOLD_SIZE : MAX_CHILDREN)) return boxes;
  const runs = [];
  boxes.forEach((box, index) => {
    if (box.kind === "node" && boxes[index - 1]?.kind === "node") runs.at(-1).push(box);
    else runs.push([box]);
  });
  let folded = runs.flatMap((run) => (run.length < MIN_FOLD_SIZE ? run : foldEvenly(run)));
  while (folded.length > MAX_CHILDREN) folded = foldEvenly(folded);
  return folded;
}

function foldEvenly(boxes) {
  const count = Math.ceil(boxes.length / FOLD_SIZE);
  const cut = (index) => Math.floor((index * boxes.length) / count);
  return Array.from({ length: count }, (_, index) => {
    const children = boxes.slice(cut(index), cut(index + 1));
    // The cost of a nested graph is already in its owner's.
    const costs = children
      .filter((box) => (box.row?.owner ?? null) === null)
      .map((box) => box.macs);
    return adopt({ kind: "fold", macs: sum(costs), open: false }, children);
  });
}

/** Open the scopes that run, level by level and nested graphs first, while the picture is small. */
function openFirstView() {
  root.open = true;
  let shown = root.children.length;
  const pending = largestFirst(root.children, (box) => Number(isNested(box)));
  for (const box of pending) {
    if (box.kind !== "scope" || box.idle) continue;
    if (shown + box.children.length > FIRST_VIEW_BOXES) continue;
    box.open = true;
    shown += box.children.length;
    pending.push(...box.children);
  }
}

function closeAll(group) {
  for (const child of group.children.filter((box) => box.children)) {
    child.open = false;
    closeAll(child);
  }
}

/** The boxes from the root down to `box`. */
function ancestry(box) {
  const path = [];
  for (let step = box; step; step = step.parent) path.push(step);
  return path.reverse();
}

function boxName(box) {
  return box.kind === "fold"
    ? `nodes ${exact(box.first + 1)}–${exact(box.last + 1)}`
    : box.row.name;
}

const nodesByName = groupBy(nodeBoxes, (node) => node.row.name);

/** The one node that a finding's location ends in, if there is one. Names may hold slashes. */
function nodeAt(location) {
  for (const { index } of location.matchAll(/^|(?<=[/: ])/g)) {
    const named = nodesByName.get(location.slice(index)) ?? [];
    const path = location.slice(0, index);
    const inScope = (node) => path.slice(0, -1).endsWith(scopeBoxes[node.row.scope].row.name);
    const candidates = named.length > 1 ? named.filter(inScope) : named;
    if (candidates.length === 1) return candidates[0];
  }
  return null;
}
