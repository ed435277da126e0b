// Positions for the visible boxes, and routes for the edges between them.
//
// dagre lays out each open group on its own, innermost first, so the time grows in step with the
// number of open groups. An edge that crosses a group's border is routed in legs: to the group's
// EXIT, between two siblings further out, and from the ENTRY of the group that it goes into.

const ENTRY = "entry";
const EXIT = "exit";
const BOX_HEIGHT = 42;
const HEADER_HEIGHT = 46;
const GROUP_PADDING = 14;

// dagre's time grows with the ranks that edges span. Legs past this total are drawn straight.
const SPAN_BUDGET = 1500;

// Opening one group leaves most others as they were, and a model's layers are alike.
const knownLayouts = new Map();

/** Set `x`, `y`, `width` and `height` of each visible box. Return those boxes and their edges. */
function layOut(labelWidth) {
  const boxes = [];
  const visit = (group) => {
    group.legs = new Map();
    group.children.forEach((box, slot) => {
      boxes.push(Object.assign(box, { slot, width: labelWidth(box), height: BOX_HEIGHT }));
      if (box.open) visit(box);
    });
  };
  root.width = 0;
  visit(root);
  const edges = visibleEdges();
  const groups = [root, ...boxes.filter((box) => box.open)];
  for (const group of [...groups].reverse()) arrange(group);
  Object.assign(root, { x: 0, y: 0 });
  groups.forEach(position);
  return { boxes, edges: edges.map((edge) => ({ ...edge, ...route(edge) })) };
}

/** One edge for all the links of a kind between two visible boxes. */
function visibleEdges() {
  const visiblePath = (box) => {
    const path = ancestry(box);
    return path.slice(0, path.findIndex((step) => !step.open) + 1 || path.length);
  };
  const edges = new Map();
  for (const { source, target, kind, value } of links) {
    const [from, to] = [visiblePath(source), visiblePath(target)];
    const fork = from.findIndex((box, depth) => box !== to[depth]);
    if (fork < 0 || fork >= to.length) continue;
    const key = [kind, ...[from, to].map((path) => path.map((box) => box.slot))].join(" ");
    if (!edges.has(key)) {
      edges.set(key, {
        kind,
        source: from.at(-1),
        target: to.at(-1),
        values: new Set(),
        exits: from
          .slice(fork + 1)
          .reverse()
          .map((box) => legOf(box.parent, box.slot, EXIT)),
        crossing: legOf(from[fork - 1], from[fork].slot, to[fork].slot),
        entries: to.slice(fork + 1).map((box) => legOf(box.parent, ENTRY, box.slot)),
      });
    }
    if (value !== null) edges.get(key).values.add(value);
  }
  return [...edges.values()];
}

function legOf(group, from, to) {
  const key = `${from} ${to}`;
  if (!group.legs.has(key)) group.legs.set(key, { group, key, from, to });
  return group.legs.get(key);
}

/** Lay out the children of `group`, whose sizes are known, and size the group to hold them. */
function arrange(group) {
  const sizes = group.children.map(({ width, height }) => ({ width, height }));
  const legs = affordableLegs(group).map(({ from, to }) => [from, to]);
  const key = JSON.stringify([sizes, legs]);
  if (!knownLayouts.has(key)) knownLayouts.set(key, runDagre(sizes, legs));
  group.plan = knownLayouts.get(key);
  group.width = Math.max(group.width, group.plan.width + 2 * GROUP_PADDING);
  group.height = HEADER_HEIGHT + group.plan.height + GROUP_PADDING;
}

function affordableLegs(group) {
  const slot = (end) => ({ [ENTRY]: -1, [EXIT]: group.children.length })[end] ?? end;
  const span = (leg) => Math.abs(slot(leg.to) - slot(leg.from));
  let spent = 0;
  return [...group.legs.values()]
    .sort((a, b) => span(a) - span(b))
    .filter((leg) => (spent += span(leg)) <= SPAN_BUDGET);
}

/**
 * The centre of each box with the top and bottom of its rank, and for each leg the vertical lanes
 * in which it passes other ranks.
 */
function runDagre(sizes, legs) {
  if (!sizes.length) return { width: 0, height: 0 };
  const graph = new dagre.graphlib.Graph().setGraph({ ranksep: 26, nodesep: 20, edgesep: 12 });
  sizes.forEach((size, slot) => graph.setNode(slot, { ...size }));
  for (const end of [ENTRY, EXIT]) {
    if (legs.some((leg) => leg.includes(end))) graph.setNode(end, { width: 1, height: 1 });
  }
  for (const [from, to] of legs) graph.setEdge(from, to, { weight: 2 });
  // Light edges, never drawn, keep ENTRY above everything and EXIT below.
  for (const slot of sizes.keys()) {
    if (graph.hasNode(ENTRY) && !graph.inEdges(slot).length) graph.setEdge(ENTRY, slot, {});
    if (graph.hasNode(EXIT) && !graph.outEdges(slot).length) graph.setEdge(slot, EXIT, {});
  }
  dagre.layout(graph);

  const nodes = sizes.map((_, slot) => graph.node(slot));
  const ranks = new Map();
  for (const [y, members] of groupBy(nodes, (node) => node.y)) {
    const reach = Math.max(...members.map((node) => node.height)) / 2;
    ranks.set(y, { top: y - reach, bottom: y + reach });
  }
  const inRanks = (points) =>
    points.filter(({ y }) => ranks.has(y)).map(({ x, y }) => ({ x, y, ...ranks.get(y) }));
  const places = inRanks(nodes);
  const lanes = new Map(
    legs.map(([from, to]) => [`${from} ${to}`, inRanks(graph.edge(from, to).points.slice(1, -1))]),
  );
  const xs = [
    ...nodes.flatMap(({ x, width }) => [x - width / 2, x + width / 2]),
    ...[...lanes.values()].flat().map(({ x }) => x),
  ];
  const [left, top] = [Math.min(...xs), Math.min(...places.map((place) => place.top))];
  const height = Math.max(...places.map((place) => place.bottom)) - top;
  return { places, lanes, left, top, width: Math.max(...xs) - left, height };
}

/** A point or lane of a group's plan, in the coordinates of the whole picture. */
function absolute(group, { x, y, top, bottom }) {
  const dx = group.x + (group.width - group.plan.width) / 2 - group.plan.left;
  const dy = group.y + HEADER_HEIGHT - group.plan.top;
  return { x: x + dx, y: y + dy, top: top + dy, bottom: bottom + dy };
}

function position(group) {
  for (const box of group.children) {
    box.rank = absolute(group, group.plan.places[box.slot]);
    box.x = box.rank.x - box.width / 2;
    box.y = box.rank.y - box.height / 2;
  }
}

/** The SVG path of an edge: straight down through ranks, and curved only in the gaps between. */
function route({ source, target, exits, crossing, entries }) {
  const lanesOf = ({ group, key }) =>
    (group.plan.lanes.get(key) ?? []).map((l) => absolute(group, l));
  const start = { x: source.rank.x, top: source.y + source.height, bottom: source.rank.bottom };
  const end = { x: target.rank.x, top: target.rank.top, bottom: target.y };
  const [before, after] = [[start], [end]];
  for (const leg of exits) {
    before.push(...lanesOf(leg));
    before.at(-1).bottom = leg.group.rank.bottom;
  }
  for (const leg of [...entries].reverse()) {
    after.unshift(...lanesOf(leg));
    after[0].top = leg.group.rank.top;
  }
  // A module that runs twice has edges that lead back up.
  const upwards = after[0].top < before.at(-1).bottom;
  const between = lanesOf(crossing).map((l) =>
    upwards ? { x: l.x, top: l.bottom, bottom: l.top } : l,
  );
  const lanes = [...before, ...between, ...after];

  // Each end leans towards where the edge goes, so that edges do not meet in one point.
  const lean = (box, x) => clamp((x - box.rank.x) / 2, -box.width * 0.35, box.width * 0.35);
  [start.x, end.x] = [start.x + lean(source, lanes[1].x), end.x + lean(target, lanes.at(-2).x)];
  end.top = Math.min(end.top, end.bottom - 6);

  const steps = lanes.slice(1).map((lane, index) => {
    const { x, bottom } = lanes[index];
    const bend = clamp((lane.top - bottom) / 2, 10, 60);
    return `C${x} ${bottom + bend} ${lane.x} ${lane.top - bend} ${lane.x} ${lane.top}V${lane.bottom}`;
  });
  return {
    path: `M${start.x} ${start.top}V${start.bottom}${steps.join("")}`,
    loose: [...exits, crossing, ...entries].some(({ group, key }) => !group.plan.lanes.has(key)),
  };
}
