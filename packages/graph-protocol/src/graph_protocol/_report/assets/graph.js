// Drawing the graph, and what clicks and searches do to it.

// Labels are monospaced, so their widths follow from their lengths.
const TITLE_ADVANCE = 7.3;
const CAPTION_ADVANCE = 6.1;

let picture = { boxes: [], edges: [] };
let selection = null;

function labelsOf(box) {
  if (box.kind !== "node") {
    const kind = box.kind === "scope" && box.row.kind !== "module" && scopeKind(box.row);
    const cost = box.macs && `${formatCount(box.macs)} MACs`;
    const caption = [kind, plural(box.size, "node"), cost].filter(Boolean).join(" · ");
    return { title: shorten(boxName(box), 32), caption, badge: "" };
  }
  const { op, name, outputs, scope } = box.row;
  const owner = scopeBoxes[scope].inlined ? scopeBoxes[scope].row.name : name;
  const shape = outputs[0]?.shape?.map((size) => size ?? "?").join("×");
  return {
    title: shorten(op, 28),
    caption: [shorten(owner, 20), shape && shorten(shape, 20)].filter(Boolean).join(" · "),
    badge: box.region === null ? "" : `F${box.region}`,
  };
}

function labelWidth(box) {
  const { title, caption, badge } = labelsOf(box);
  const firstLine = (title.length + (badge ? badge.length + 1 : 0)) * TITLE_ADVANCE;
  return (
    Math.ceil(Math.max(firstLine, caption.length * CAPTION_ADVANCE)) + (box.children ? 44 : 20)
  );
}

function toneOf(box) {
  if (isNested(box)) return "nested";
  if (box.kind === "node" && box.region !== null) return "fusible";
  return box.macs && !box.open ? "compute" : null;
}

function drawBox(box) {
  const { title, caption, badge } = labelsOf(box);
  const { x, y, width, height, open, children } = box;
  const left = children ? 34 : 10;
  const share = report.macs && !open ? Math.min(box.macs / report.macs, 1) : 0;
  const attributes = {
    class: classes("box", box.kind, toneOf(box), open && "open"),
    transform: `translate(${x} ${y})`,
    tabindex: 0,
    role: "button",
    "aria-label": boxName(box),
    onclick: () => select(box),
    ondblclick: () => children && toggle(box),
    onkeydown: (event) => event.key === "Enter" && (children ? toggle(box) : select(box)),
  };
  box.element = svg(
    "g",
    attributes,
    svg("title", {}, boxName(box)),
    Boolean(children && !open) && svg("rect", { class: "stack", x: 3, y: 3, width, height, rx: 7 }),
    svg("rect", { class: "body", width, height, rx: 7 }),
    svg("text", { x: left, y: 17 }, title),
    svg("text", { class: "caption", x: left, y: 31 }, caption),
    svg("text", { class: "badge", x: width - 8, y: 17 }, badge),
    share > 0 &&
      svg("rect", { class: "cost", x: 6, y: 37, width: (width - 12) * share, height: 2.5 }),
    Boolean(box.severity && !open) &&
      svg("circle", { class: `flag ${box.severity}`, cx: width - 2, cy: 2, r: 5 }),
    Boolean(children) && drawToggle(box),
  );
  return box.element;
}

function drawToggle(box) {
  const onclick = (event) => {
    event.stopPropagation();
    toggle(box);
  };
  return svg(
    "g",
    { class: "toggle", onclick, ondblclick: (event) => event.stopPropagation() },
    svg("rect", { x: 9, y: 11, width: 18, height: 18, rx: 4 }),
    svg("path", { d: box.open ? "M13 20h10" : "M13 20h10M18 15v10" }),
  );
}

function drawEdge(edge) {
  const { source, target, kind, loose, path, values } = edge;
  const fused =
    kind === "data" && Number.isInteger(source.region) && source.region === target.region;
  const attributes = { class: classes("edge", kind, fused && "fused", loose && "loose"), d: path };
  edge.element = svg("path", attributes, svg("title", {}, shorten([...values].join(", "), 200)));
  return edge.element;
}

function drawGraph() {
  picture = layOut(labelWidth);
  byId("scene").replaceChildren(
    svg("g", {}, picture.edges.map(drawEdge), picture.boxes.map(drawBox)),
  );
  highlight();
}

/** Mark the selection, its edges and the rest of its fusible region. */
function highlight() {
  const region = selection?.region ?? null;
  for (const box of picture.boxes) {
    box.element.classList.toggle("selected", box === selection);
    box.element.classList.toggle("related", region !== null && box.region === region);
  }
  for (const { element, source, target } of picture.edges) {
    element.classList.toggle("related", source === selection || target === selection);
  }
}

function select(box) {
  selection = box;
  showDetails(box);
  highlight();
}

/** Open or close a group, and keep its button under the pointer. */
function toggle(group) {
  const { x, y } = group;
  group.open = !group.open;
  drawGraph();
  panBy((x - group.x) * view.scale, (y - group.y) * view.scale);
  group.element.focus({ preventScroll: true });
}

/** Select `box`, open the groups around it and around `others`, and bring it into view. */
function reveal(box, others = []) {
  const shown = box.inlined ? box.children[0] : box;
  for (const group of [shown, ...others].flatMap((each) => ancestry(each).slice(0, -1))) {
    group.open = true;
  }
  select(box);
  drawGraph();
  if (shown === root) fitView(READABLE_SCALE);
  else if (shown.parent) centerOn(shown);
  byId("graph").scrollIntoView({ block: "nearest" });
}

const boxLink = (box) => link(boxName(box), () => reveal(box));

function revealRegion(region) {
  const [first, ...others] = region.nodes.slice(0, MAX_CHILDREN).map((node) => nodeBoxes[node]);
  if (first) reveal(first, others);
}

/** The scopes and nodes whose name, operator or outputs contain `text`, exact names first. */
function search(text) {
  const query = text.toLowerCase();
  const words = ({ row }) => [row.name, row.op ?? "", ...(row.outputs ?? []).map((t) => t.name)];
  const found = [...scopeBoxes, ...nodeBoxes].filter((box) =>
    words(box).some((word) => word.toLowerCase().includes(query)),
  );
  return largestFirst(found, (box) => Number(box.row.name.toLowerCase() === query));
}

function enableSearch() {
  const [input, popup] = [byId("search"), byId("matches")];
  let matches = [];
  let next = 0;
  const choose = (box) => {
    popup.hidden = true;
    reveal(box);
  };
  const cells = (box) => [
    link(boxName(box), () => choose(box)),
    muted(shorten(box.row.op ?? box.row.kind, 16)),
  ];
  input.addEventListener("input", () => {
    const text = input.value.trim();
    [matches, next] = [text ? search(text) : [], 0];
    popup.hidden = !text;
    popup.replaceChildren(
      table([`${exact(matches.length)} found`, "Enter steps through"], matches, cells),
    );
  });
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && matches.length) choose(matches[next++ % matches.length]);
  });
  byId("canvas").addEventListener("pointerdown", () => (popup.hidden = true));
}

function showGraph() {
  drawGraph();
  enablePanAndZoom();
  enableSearch();
  byId("collapse").addEventListener("click", () => {
    closeAll(root);
    select(null);
    drawGraph();
    fitView(READABLE_SCALE);
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));
  // In a notebook the frame may have no size yet.
  const observer = new ResizeObserver(() => {
    if (!canvasBounds().width) return;
    observer.disconnect();
    fitView(READABLE_SCALE);
  });
  observer.observe(byId("stage"));
}
