// The cost of each operator over a whole run, wherever its nodes lie.

const product = (a, b) => (a === 0 || b === 0 ? 0 : a === null || b === null ? null : a * b);

/** The sum of `[count, formula]` pairs, with like products collected, or null if one is unknown. */
function sumOfFormulas(pairs) {
  if (pairs.some(([count, text]) => count === null || !text)) return null;
  const terms = pairs.map(([count, text]) => {
    const [, factor = 1, names] = text.match(/^(?:(\d+)\*)?([\w*]+)$/) ?? [];
    return { count: count * factor, product: names ?? `(${text})` };
  });
  const collected = [...groupBy(terms, (each) => each.product)].map(([text, like]) => {
    const count = sum(like.map((each) => each.count));
    return count && (text === "1" ? `${count}` : count === 1 ? text : `${count}*${text}`);
  });
  return collected.filter(Boolean).join(" + ");
}

/** How often each of one node's graphs runs. Of undecided branches, the costlier one counts. */
function runCounts(graphs) {
  const possible = graphs.filter(({ row }) => row.kind === "branch" && row.taken !== false);
  const [costlier] = [...possible].sort((a, b) => (b.macs ?? Infinity) - (a.macs ?? Infinity));
  return graphs.map((graph) => {
    if (graph.row.kind === "branch") return Number(graph === costlier);
    return graph.row.kind === "function" ? 1 : graph.row.iterations;
  });
}

/**
 * A group for each operator, with its totals. The MACs add up to the report's.
 *
 * Where a loop's iterations differ, the report has the rows of only one. The loop's cost is then
 * split as in that iteration, which is an estimate if several operators share it.
 */
function operatorTotals() {
  const owned = groupBy(scopeBoxes.filter(isNested), (graph) => nodeBoxes[graph.row.owner]);
  const runs = new Map([[root, { times: 1, loop: null }]]);
  const own = new Map(nodeBoxes.map((node) => [node, node.macs]));
  for (const [owner, graphs] of owned) {
    const outer = runs.get(graphs[0].scope.graph);
    const counts = owner ? runCounts(graphs) : graphs.map(() => 1);
    const inside = sum(graphs.map((graph, index) => product(counts[index], graph.macs)));
    const scale = owner?.macs && inside ? owner.macs / inside : 1;
    if (owner && inside !== 0) own.set(owner, inside === null || owner.macs !== null ? 0 : null);
    graphs.forEach((graph, index) => {
      const times = product(outer.times, product(counts[index], scale));
      runs.set(graph, { times, loop: outer.loop ?? (scale === 1 ? null : owner) });
    });
  }
  const runOf = (node) => runs.get(node.scope.graph);
  const cost = (node) => product(own.get(node), runOf(node).times);
  const term = (node) =>
    cost(node) === null ? [runOf(node).times, node.row.formulas.macs] : [cost(node), "1"];
  const byLoop = groupBy(nodeBoxes.filter(cost), (node) => runOf(node).loop);
  byLoop.delete(null);
  const operators = [...byLoop.values()].map((nodes) => new Set(nodes.map((node) => node.row.op)));
  const estimated = new Set(operators.flatMap((ops) => (ops.size > 1 ? [...ops] : [])));
  return [...groupBy(nodeBoxes, (node) => node.row.op)].map(([op, nodes]) => {
    const [idle, macs] = [nodes.filter(isIdle).length, sum(nodes.map(cost))];
    const count = nodes.length - idle;
    // The time of a node that runs graphs is that of the nodes in them.
    const plain = nodes.filter((node) => !owned.has(node));
    const times = {
      seconds: sum(plain.map(secondsOf)),
      reference_seconds: sum(plain.map((node) => referenceFor(node) ?? 0)),
    };
    const rounded = macs && Math.round(macs);
    const formula = macs === null ? sumOfFormulas(nodes.map(term)) : null;
    const row = { name: op, count, idle, macs: rounded, formula, estimated: estimated.has(op) };
    const members = largestFirst(nodes, (node) => (isIdle(node) ? -2 : secondsOf(node) || node.macs));
    return group("operator", { ...row, ...times }, members);
  });
}

/** Filled once the outline is built. */
const operators = [];

function assignOperators() {
  operators.push(...operatorTotals());
  for (const operator of operators) for (const node of operator.members) node.operator = operator;
}
