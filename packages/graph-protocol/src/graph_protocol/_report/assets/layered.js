// A layered drawing of a small directed graph, after Sugiyama: put the boxes in ranks, give each
// edge a lane through the ranks that it passes, order each rank, and line up what is connected.
//
// A leg is `{from, to, trunk}`. Its ends are positions in `sizes`, or ENTRY above all the ranks and
// EXIT below them. Legs with the same `trunk` carry one box's results, and share their lanes.

const ENTRY = "entry";
const EXIT = "exit";
const RANK_GAP = 28;
const BOX_GAP = 20;
const LANE_GAP = 12;
const ORDERING_SWEEPS = 4;
const SETTLING_PASSES = 6;

/** `places` for the boxes and `lanes` for the legs, as `{x, top, bottom}`, and the total size. */
function layOutLayers(sizes, legs) {
  const rankOf = assignRanks(sizes.length, legs);
  const boxes = sizes.map((size, slot) => vertex(rankOf[slot], size));
  const lanes = routeLanes(boxes, legs);
  const vertices = [...boxes, ...new Set(lanes.flat())];
  const byRank = groupBy(vertices, (each) => each.rank);
  const ranks = Array.from({ length: Math.max(-1, ...rankOf) + 1 }, (_, r) => byRank.get(r) ?? []);
  orderRanks(ranks);
  placeColumns(ranks, alignColumns(ranks));

  let [left, right, top] = [Infinity, -Infinity, 0];
  for (const rank of ranks) {
    const bottom = top + Math.max(0, ...rank.map((each) => each.height));
    for (const each of rank) {
      Object.assign(each, { top, bottom });
      left = Math.min(left, each.column.x - each.width / 2);
      right = Math.max(right, each.column.x + each.width / 2);
    }
    top = bottom + RANK_GAP;
  }
  const place = ({ column, top, bottom }) => ({ x: column.x - left, top, bottom });
  return {
    places: boxes.map(place),
    lanes: lanes.map((leg) => leg.map(place)),
    width: Math.max(right - left, 0),
    height: Math.max(top - RANK_GAP, 0),
  };
}

/** A box, or without a size one rank's stretch of a lane. */
function vertex(rank, { width, height } = { width: 0, height: 0 }) {
  return { rank, width, height, above: new Set(), below: new Set() };
}

/** The rank of each box: below what it reads, unless that would close a cycle. */
function assignRanks(count, legs) {
  const slots = [...Array(count).keys()];
  const inner = legs.filter(({ from, to }) => from !== ENTRY && to !== EXIT);
  const sources = slots.map(() => new Set());
  for (const { from, to } of inner) sources[to].add(from);

  // A topological order. In a cycle, the box that runs first goes first.
  const order = [];
  for (const waiting = new Set(slots); waiting.size; waiting.delete(order.at(-1))) {
    const isReady = (slot) => ![...sources[slot]].some((source) => waiting.has(source));
    order.push([...waiting].find(isReady) ?? Math.min(...waiting));
  }
  const [above, below] = [slots.map(() => new Set()), slots.map(() => new Set())];
  for (const { from, to } of inner) {
    const [upper, lower] = order.indexOf(from) < order.indexOf(to) ? [from, to] : [to, from];
    below[upper].add(lower);
    above[lower].add(upper);
  }
  const rank = [];
  const ranksOf = (neighbours) => [...neighbours].map((slot) => rank[slot]);
  for (const slot of order) rank[slot] = Math.max(-1, ...ranksOf(above[slot])) + 1;
  // A box sinks to just above its first reader, if that makes its edges no longer in sum.
  for (const slot of order.reverse()) {
    if (below[slot].size >= Math.max(above[slot].size, 1)) {
      rank[slot] = Math.min(...ranksOf(below[slot])) - 1;
    }
  }
  return rank;
}

/** The vertices of each leg's lane, from its source on. Joins all vertices to their neighbours. */
function routeLanes(boxes, legs) {
  const depth = Math.max(-1, ...boxes.map((box) => box.rank)) + 1;
  const shared = new Map();
  const stretch = (trunk, first, last) =>
    Array.from({ length: last - first + 1 }, (_, step) => {
      const key = `${trunk} ${first + step}`;
      if (!shared.has(key)) shared.set(key, vertex(first + step));
      return shared.get(key);
    });
  const join = (...path) =>
    path.slice(1).forEach((lower, index) => {
      if (!lower || !path[index]) return;
      path[index].below.add(lower);
      lower.above.add(path[index]);
    });
  return legs.map(({ from, to, trunk }) => {
    const [source, target] = [boxes[from], boxes[to]];
    const [start, end] = [source?.rank ?? -1, target?.rank ?? depth];
    if (start < end) {
      const lane = stretch(trunk, start + 1, end - 1);
      join(source, ...lane, target);
      return lane;
    }
    // An edge that leads back up passes beside both of its ends.
    const lane = stretch(`${trunk} up`, end, start);
    join(...lane);
    join(target, lane[1]);
    join(lane.at(-2), source);
    return lane.reverse();
  });
}

const mean = (numbers) => sum(numbers) / numbers.length;

/** Reduce crossings: sweep down and up, sorting each rank by the mean `index` of its neighbours. */
function orderRanks(ranks) {
  const number = (rank) => rank.forEach((each, index) => (each.index = index));
  const sweep = (sequence, side) => {
    for (const rank of sequence) {
      const pull = (each) => mean([...each[side]].map((neighbour) => neighbour.index));
      const pulled = rank.filter((each) => each[side].size).map((each) => [pull(each), each]);
      pulled.sort(([a], [b]) => a - b);
      // A vertex with no neighbour on this side stays where it is.
      rank.forEach((each, index) => (rank[index] = each[side].size ? pulled.shift()[1] : each));
      number(rank);
    }
  };
  ranks.forEach(number);
  for (let round = 0; round < ORDERING_SWEEPS; round++) {
    sweep(ranks, "above");
    sweep([...ranks].reverse(), "below");
  }
  sweep(ranks, "above");
}

/**
 * Stack vertices into columns, as Brandes and Köpf do, so that their edges run straight down.
 * Lanes have the first choice, then edges between boxes, and of those the middle one of a fan.
 */
function alignColumns(ranks) {
  const offCentre = (each, among) =>
    Math.abs(each.index - mean([...among].map((other) => other.index)));
  const columns = [];
  for (const rank of ranks) {
    const pairs = rank.flatMap((lower) =>
      [...lower.above].map((upper) => ({
        upper,
        lower,
        kind: !upper.width && !lower.width ? 0 : upper.width && lower.width ? 1 : 2,
        skew: offCentre(lower, upper.below) + offCentre(upper, lower.above),
      })),
    );
    const chosen = [];
    for (const pair of pairs.sort((a, b) => a.kind - b.kind || a.skew - b.skew)) {
      const isBeside = ({ upper, lower }) =>
        (upper.index - pair.upper.index) * (lower.index - pair.lower.index) > 0;
      if (chosen.every(isBeside)) chosen.push(pair);
    }
    for (const { upper, lower } of chosen) lower.column = upper.column;
    for (const each of rank) {
      if (!each.column) columns.push((each.column = { members: [], left: [], right: [] }));
      each.column.members.push(each);
    }
  }
  return columns;
}

/** Set each column's `x`: packed side by side, and then drawn towards what it is joined to. */
function placeColumns(ranks, columns) {
  for (const rank of ranks) {
    rank.slice(1).forEach((right, index) => {
      const left = rank[index];
      const gap = (left.width + right.width) / 2 + (left.width && right.width ? BOX_GAP : LANE_GAP);
      left.column.right.push({ column: right.column, gap });
      right.column.left.push({ column: left.column, gap });
    });
  }
  const lowest = ({ left }) => Math.max(...left.map(({ column, gap }) => column.x + gap));
  const highest = ({ right }) => Math.min(...right.map(({ column, gap }) => column.x - gap));

  for (const column of columns) column.waiting = column.left.length;
  const leftFirst = columns.filter((column) => !column.waiting);
  for (const column of leftFirst) {
    column.x = Math.max(lowest(column), column.members[0].width / 2);
    for (const next of column.right) if (!--next.column.waiting) leftFirst.push(next.column);
  }
  for (let pass = 0; pass < SETTLING_PASSES; pass++) {
    for (const column of leftFirst.reverse()) {
      const joined = column.members.flatMap(({ above, below }) => [...above, ...below]);
      const pulls = joined.filter((each) => each.column !== column).map((each) => each.column.x);
      if (pulls.length) column.x = clamp(mean(pulls), lowest(column), highest(column));
    }
  }
}
