// The memory in use while each node runs.

const MAX_COLUMNS = 600;
const CHART_HEIGHT = 100;
const PEAK_ROWS = 5;

/** The node that each column shows: of those that share it, the highest, so that no peak is lost. */
function timelineColumns(running) {
  const count = Math.min(running.length, MAX_COLUMNS);
  const height = (node) => (node.first === report.peak_node ? Infinity : node.row.live_bytes);
  const cut = (index) => Math.floor((index * running.length) / count);
  const share = (index) => running.slice(cut(index), cut(index + 1));
  return Array.from({ length: count }, (_, index) => largestFirst(share(index), height)[0]);
}

function describeLive(node) {
  const peak = node.first === report.peak_node ? "peak of " : "";
  return `${peak}${formatBytes(node.row.live_bytes)} at ${node.row.name}`;
}

function drawTimeline(columns) {
  const sizes = columns.map((node) => node.row.live_bytes);
  const top = Math.max(...sizes, 1) * 1.05;
  const steps = sizes.map((size, x) => `V${CHART_HEIGHT * (1 - (size ?? 0) / top)}H${x + 1}`);
  const rule = (kind, x) => svg("line", { class: kind, x1: x, x2: x, y1: 0, y2: CHART_HEIGHT });
  const peak = columns.findIndex((node) => node.first === report.peak_node);
  const cursor = svg("g", {});
  const columnAt = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    return clamp(
      Math.floor(((event.clientX - left) / width) * columns.length),
      0,
      columns.length - 1,
    );
  };
  const point = (column) => {
    cursor.replaceChildren(column === peak ? "" : rule("cursor", column + 0.5));
    byId("readout").textContent = column < 0 ? "" : describeLive(columns[column]);
  };
  point(peak);
  const attributes = {
    viewBox: `0 0 ${columns.length} ${CHART_HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Memory in use at each node",
    onpointermove: (event) => point(columnAt(event)),
    onpointerleave: () => point(peak),
    onclick: (event) => reveal(columns[columnAt(event)]),
  };
  return svg(
    "svg",
    attributes,
    svg("path", { class: "area", d: `M0 ${CHART_HEIGHT}${steps.join("")}V${CHART_HEIGHT}z` }),
    // Shaded, so that an unknown size does not read as zero.
    sizes.map(
      (size, x) =>
        size === null && svg("rect", { class: "gap", x, width: 1, height: CHART_HEIGHT }),
    ),
    peak >= 0 && rule("peak", peak + 0.5),
    cursor,
  );
}

function showMemory() {
  const running = nodeBoxes.filter((node) => !isIdle(node));
  const unknown = running.filter((node) => node.row.live_bytes === null).length;
  if (unknown === running.length) {
    byId("timeline").append(
      empty(`No timeline: ${report.unknown.peak_bytes ?? "no node has a known size"}`),
    );
  } else {
    const gaps = unknown ? `; grey where unknown (${plural(unknown, "node")})` : "";
    const axis = ["1", `nodes in running order${gaps}`, exact(running.length)].map(muted);
    const chart = drawTimeline(timelineColumns(running));
    byId("timeline").append(chart, html("div", { class: "axis" }, axis));
  }
  const tensors = largestFirst(report.peak_tensors, (tensor) => tensor.nbytes);
  if (!tensors.length) return;
  const heading = `Alive at the peak (${exact(tensors.length)})`;
  byId("peak-tensors").append(tensorTable(heading, tensors, { first: PEAK_ROWS }));
}
