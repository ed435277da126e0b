// The report as a tree of boxes: nodes, the inputs and outputs of graphs, scopes, and folds that
// each stand for a run of siblings. No box has more than MAX_CHILDREN children, which is what keeps
// every layout small. A weight or constant is no child, but a line in each node that reads it.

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
  captures: [],
  formulas: report.formulas,
};

const scopeBoxes = (report.scopes.length ? report.scopes : [MAIN_GRAPH]).map((row) => ({
  kind: "scope",
  row,
  macs: row.macs,
  nodeCount: 0,
  runningCount: 0,
  children: [],
  subscopes: [],
  findings: [],
  open: false,
}));
const root = scopeBoxes[0];

const leaf = (kind, row, scope) => ({
  kind,
  row,
  scope,
  first: Infinity,
  last: -Infinity,
  size: 0,
  macs: 0,
  region: null,
  tag: null,
  kernels: [],
  findings: [],
  incoming: [],
  outgoing: [],
  embedded: [],
});

const nodeBoxes = report.nodes.map((row, index) => ({
  ...leaf("node", row, scopeBoxes[row.scope]),
  first: index,
  last: index,
  size: 1,
  macs: row.macs,
}));

/** The boxes of weights, and of the inputs and outputs of graphs. */
const tensorBoxes = [];

/** The box that defines each tensor, by id. */
const definers = new Map();

/** `{source, target, kind, value}` between boxes. A `result` leads from a graph to its owner. */
const links = report.edges.map((edge) => ({
  ...edge,
  source: nodeBoxes[edge.source],
  target: nodeBoxes[edge.target],
}));

const isNested = (box) => box.kind === "scope" && box !== root && box.row.kind !== "module";

const hasMacs = (box) => Boolean(box.macs || box.row?.formulas?.macs);

/** Whether a box is in a branch that is not taken, or a loop of no iterations. */
const isIdle = (box) => Boolean(box.idle ?? box.scope?.idle ?? box.children?.every(isIdle));

function buildOutline() {
  report.regions.forEach((region, index) => {
    for (const node of region.nodes) nodeBoxes[node].region = index;
  });
  Object.assign(root, { graph: root, idle: false });
  for (const scope of scopeBoxes.slice(1)) {
    const { parent, taken, iterations } = scope.row;
    scope.scope = scopeBoxes[parent];
    scope.scope.subscopes.push(scope);
    scope.graph = isNested(scope) ? scope : scope.scope.graph;
    scope.idle = taken === false || iterations === 0 || scope.scope.idle;
  }
  addTensors();
  for (const edge of links) {
    edge.source.outgoing.push(edge);
    edge.target.incoming.push(edge);
  }
  for (const { scope } of nodeBoxes) {
    scope.nodeCount++;
    if (!scope.idle) scope.runningCount++;
  }
  for (const box of [...tensorBoxes, ...nodeBoxes]) {
    box.host = hostOf(box);
    if (!box.host) box.scope.children.push(box);
  }
  for (const node of nodeBoxes) {
    const read = new Set(node.row.inputs.map((tensor) => definers.get(tensor.id)));
    node.embedded = [...read].filter((box) => box?.host);
  }
  // A scope follows its parent in the report, so backwards each is complete before it is needed.
  for (const scope of [...scopeBoxes].reverse()) placeScope(scope);
  root.open = true;
}

/** Make the boxes of the tensors that no node computes and of the outputs, and link them. */
function addTensors() {
  const identified = (tensors) => tensors.filter((tensor) => tensor.id !== null);
  const add = (kind, tensor, scope) => tensorBoxes[tensorBoxes.push(leaf(kind, tensor, scope)) - 1];
  const define = (kind, tensors, scope) => {
    for (const tensor of identified(tensors)) {
      if (!definers.has(tensor.id)) definers.set(tensor.id, add(kind, tensor, scope));
    }
  };
  const graphs = [[root, report], ...scopeBoxes.filter(isNested).map((box) => [box, box.row])];
  for (const node of nodeBoxes) {
    for (const tensor of identified(node.row.outputs)) definers.set(tensor.id, node);
  }
  define("weight", report.weights, root);
  for (const [graph, { inputs }] of graphs) define("input", inputs, graph);

  const connect = (tensor, target) => {
    const source = definers.get(tensor.id);
    // The report's own edges join the nodes.
    if (!source || (source.kind === "node" && target.kind === "node")) return;
    const captured = target.scope.graph.row.captures.some(({ id }) => id === tensor.id);
    links.push({ source, target, kind: captured ? "capture" : "data", value: tensor.name });
  };
  for (const node of nodeBoxes) {
    for (const [, [tensor]] of groupBy(node.row.inputs, ({ id }) => id)) connect(tensor, node);
  }
  for (const [graph, { outputs }] of graphs) {
    for (const tensor of identified(outputs)) connect(tensor, add("output", tensor, graph));
  }
}

/** The first of the nodes that show a weight or a constant, unless it needs a box of its own. */
function hostOf(box) {
  const isConstant = box.kind === "weight" || (box.row.op === "Constant" && !box.incoming.length);
  const shows = ({ target }) => target.row.inputs?.some(({ id }) => definers.get(id) === box);
  return isConstant && box.outgoing.every(shows) ? box.outgoing[0]?.target : undefined;
}

const isUnusedWeight = (box) => box.kind === "weight" && !box.outgoing.length;

function placeScope(scope) {
  const order = (box) => {
    if (box.kind === "output") return report.nodes.length;
    // A nested graph comes just before its owner, or a fold could hold both its inputs and its owner.
    return (box.row.owner ?? null) === null ? Math.max(box.last, -1) : box.row.owner - 0.5;
  };
  const spare = scope.children.filter(isUnusedWeight);
  const others = scope.children.filter((box) => !isUnusedWeight(box));
  const boxes = foldSiblings(others.sort((a, b) => order(a) - order(b)));
  // They would fill the top of the picture, as the counters of a ResNet's batch norms do.
  const name = plural(spare.length, "unused weight");
  const store = { kind: "fold", name, macs: 0, findings: [], open: false };
  adopt(scope, [...boxes, ...(spare.length > 1 ? [adopt(store, foldSiblings(spare))] : spare)]);
  if (scope === root) return;
  scope.scope.nodeCount += scope.nodeCount;
  scope.scope.runningCount += scope.runningCount;
  if (!scope.children.length) return;
  // A box around each Linear and ReLU would hide more than it shows.
  scope.inlined = !isNested(scope) && !scope.subscopes.length && scope.size <= MAX_INLINED_MODULE;
  scope.scope.children.push(...(scope.inlined ? scope.children : [scope]));
  if (scope.row.owner !== null) {
    const target = nodeBoxes[scope.row.owner];
    const result = { source: scope, target, kind: "result", value: null };
    links.push(result);
    target.incoming.push(result);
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

/** At most MAX_CHILDREN boxes for `boxes`. Runs of one kind go first, so that scopes show. */
function foldSiblings(boxes) {
  const hasScopes = boxes.some((box) => box.kind === "scope");
  if (boxes.length <= (hasScopes ? FOLD_SIZE : MAX_CHILDREN)) return boxes;
  const runs = [];
  boxes.forEach((box, index) => {
    if (box.kind !== "scope" && boxes[index - 1]?.kind === box.kind) runs.at(-1).push(box);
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
    return adopt({ kind: "fold", macs: sum(costs), findings: [], open: false }, children);
  });
}

/** Whether a scope holds nearly all that runs, and so says little until it is opened. */
const isWrapper = (scope) => scope.runningCount > root.runningCount * 0.9;

/** Open the scopes that run, level by level and nested graphs first, while the picture is small. */
function openFirstView(measureWidth, room) {
  let [shown, width] = [root.children.length, measureWidth()];
  const pending = largestFirst(root.children, (box) => Number(isNested(box)));
  const isClosedScope = (box) => box.kind === "scope" && !box.idle && !box.open;
  for (const box of pending) {
    if (!isClosedScope(box)) continue;
    // Of a model's equal layers, all open or none does.
    const twins = box.parent.children.filter((each) => isClosedScope(each) && each.size === box.size);
    const children = twins.flatMap((twin) => twin.children);
    if (shown + children.length > FIRST_VIEW_BOXES && !isWrapper(box)) continue;
    for (const twin of twins) twin.open = true;
    const wider = measureWidth();
    if (wider > Math.max(width, room) && !isWrapper(box)) {
      for (const twin of twins) twin.open = false;
      continue;
    }
    [shown, width] = [shown + children.length, wider];
    pending.push(...children);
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

/** The box in which `box` can be seen. Not everything has one of its own. */
function drawnAs(box) {
  if (box.inlined) return box.children[0];
  return box.host ?? (box === root || box.parent ? box : drawnAs(box.scope));
}

function boxName(box) {
  if (box.kind !== "fold") return box.title ?? box.row.name;
  if (box.name) return box.name;
  if (box.size) return `nodes ${exact(box.first + 1)}–${exact(box.last + 1)}`;
  const end = (each, side) => (each.children ? end(each.children.at(side), side) : each.row.name);
  return `${end(box, 0)} – ${end(box, -1)}`;
}
