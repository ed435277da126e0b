// Positions for the visible boxes, and routes for the edges between them.
//
// Each open group is laid out on its own, innermost first, so the time grows in step with the
// number of open groups. An edge that crosses a group's border is routed in legs: to the group's
// EXIT, between two siblings further out, and from the ENTRY of the group that it goes into.

const HEADER_HEIGHT = 46;
const GROUP_PADDING = 14;

// Opening one group leaves most others as they were, and a model's layers are alike.
const knownLayouts = new Map();

/** Set `x`, `y`, `width` and `height` of each visible box. Return those boxes and their edges. */
function layOut(closedSize) {
  const boxes = [];
  const visit = (group) => {
    Object.assign(group, { legs: new Map(), trunks: new Map() });
    group.children.forEach((box, slot) => {
      boxes.push(Object.assign(box, { slot }, closedSize(box)));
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
  return { boxes, edges: edges.map((edge) => ({ ...edge, path: route(edge) })) };
}

/** One edge for all the links of a kind between two visible boxes. */
function visibleEdges() {
  const visiblePath = (box) => {
    const path = ancestry(box);
    return path.slice(0, path.findIndex((step) => !step.open) + 1 || path.length);
  };
  const edges = new Map();
  for (const { source, target, kind, value } of links) {
    if (source.host) continue;
    const [from, to] = [visiblePath(source), visiblePath(target)];
    const fork = from.findIndex((box, depth) => box !== to[depth]);
    if (fork < 0 || fork >= to.length) continue;
    const key = [kind, ...[from, to].map((path) => path.map((box) => box.slot))].join(" ");
    if (!edges.has(key)) {
      const leg = (group, start, end) => legOf(group, start, end, from.at(-1), kind);
      edges.set(key, {
        kind,
        source: from.at(-1),
        target: to.at(-1),
        values: new Set(),
        exits: from
          .slice(fork + 1)
          .reverse()
          .map((box) => leg(box.parent, box.slot, EXIT)),
        crossing: leg(from[fork - 1], from[fork].slot, to[fork].slot),
        entries: to.slice(fork + 1).map((box) => leg(box.parent, ENTRY, box.slot)),
      });
    }
    if (value !== null) edges.get(key).values.add(value);
  }
  return [...edges.values()];
}

/** Edges of one `kind` from one `source` share a trunk, and part only where they have to. */
function legOf(group, from, to, source, kind) {
  if (!group.trunks.has(source)) group.trunks.set(source, group.trunks.size);
  const trunk = `${group.trunks.get(source)} ${kind}`;
  const key = `${from} ${to} ${trunk}`;
  const index = group.legs.size;
  if (!group.legs.has(key)) group.legs.set(key, { group, index, from, to, trunk });
  return group.legs.get(key);
}

/** Lay out the children of `group`, whose sizes are known, and size the group to hold them. */
function arrange(group) {
  const sizes = group.children.map(({ width, height }) => ({ width, height }));
  const legs = [...group.legs.values()].map(({ from, to, trunk }) => ({ from, to, trunk }));
  const key = JSON.stringify([sizes, legs]);
  if (!knownLayouts.has(key)) knownLayouts.set(key, layOutLayers(sizes, legs));
  group.plan = knownLayouts.get(key);
  group.width = Math.max(group.width, group.plan.width + 2 * GROUP_PADDING);
  group.height = HEADER_HEIGHT + group.plan.height + GROUP_PADDING;
}

/** A place or lane of a group's plan, in the coordinates of the whole picture. */
function absolute(group, { x, top, bottom }) {
  const dx = group.x + (group.width - group.plan.width) / 2;
  const dy = group.y + HEADER_HEIGHT;
  return { x: x + dx, top: top + dy, bottom: bottom + dy };
}

function position(group) {
  for (const box of group.children) {
    box.rank = absolute(group, group.plan.places[box.slot]);
    box.x = box.rank.x - box.width / 2;
    box.y = (box.rank.top + box.rank.bottom - box.height) / 2;
  }
}

/** The SVG path of an edge: straight down through ranks, and curved only in the gaps between. */
function route({ source, target, exits, crossing, entries }) {
  const lanesOf = ({ group, index }) => group.plan.lanes[index].map((l) => absolute(group, l));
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

  const heading = (lane) => (lane.bottom < lane.top ? -1 : 1);
  const steps = lanes.slice(1).map((lane, index) => {
    const last = lanes[index];
    const bend = clamp(Math.abs(lane.top - last.bottom) / 2, 12, 60);
    const [leaving, arriving] = [last.bottom + heading(last) * bend, lane.top - heading(lane) * bend];
    return `C${last.x} ${leaving} ${lane.x} ${arriving} ${lane.x} ${lane.top}V${lane.bottom}`;
  });
  return `M${start.x} ${start.top}V${start.bottom}${steps.join("")}`;
}
