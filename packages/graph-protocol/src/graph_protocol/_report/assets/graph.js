// Drawing the graph.

// Labels are monospaced, so their widths follow from their lengths.
const TITLE_ADVANCE = 7.3;
const CAPTION_ADVANCE = 6.1;
const BOX_HEIGHT = 42;
const LINE_HEIGHT = 14;
const MAX_LINES = 6;
const NAME_WIDTH = 30;

let picture = { boxes: [], edges: [] };

const shapeText = (tensor) => shorten(tensor?.shape?.map((size) => size ?? "?").join("×") ?? "", 40);

/** The name of `box` within its parent: short, and unlike those of its siblings. */
function shortName(box) {
  const localName = (each) => {
    if (each.kind === "fold") return boxName(each);
    const named = each.scope.inlined ? each.scope : each;
    return relativeName(named.row.name, named.scope === root ? "" : named.scope.row.name);
  };
  box.parent.shortNames ??= abbreviate(box.parent.children.map(localName), NAME_WIDTH);
  return box.parent.shortNames[box.parent.children.indexOf(box)];
}

/** The lines for the weights and constants that a node reads, each with the box it stands for. */
function embeddedLines({ embedded }) {
  const tensors = embedded.map((box) => (box.kind === "node" ? box.row.outputs[0] : box.row));
  const ends = tensors.map(({ name }) => name.split(/[./]|::/).at(-1));
  const isDistinct = new Set(ends).size === ends.length;
  const names = abbreviate(isDistinct ? ends : tensors.map(({ name }) => name), 14);
  const lines = tensors.map((tensor, index) => {
    const isLiteral = tensor.contents !== null && tensor.contents.length <= 24;
    const name = isLiteral && embedded[index].kind === "node" ? "" : names[index];
    const value = isLiteral ? `= ${tensor.contents}` : `⟨${shapeText(tensor)}⟩`;
    return { text: `${name} ${value}`.trim(), box: embedded[index] };
  });
  if (lines.length <= MAX_LINES) return lines;
  return [...lines.slice(0, MAX_LINES - 1), { text: `and ${lines.length - MAX_LINES + 1} more` }];
}

function labelsOf(box) {
  const joined = (...parts) => parts.filter(Boolean).join(" · ");
  const plain = { title: shortName(box), badge: "", lines: [] };
  if (box.children) {
    const kind = isNested(box) ? scopeKind(box.row) : box.row?.note && shorten(box.row.note, 24);
    const size = box.nodeCount ?? box.size;
    const macs = box.macs && `${formatCount(box.macs)} MACs`;
    const cost = joined(macs, secondsOf(box) && formatSeconds(secondsOf(box)));
    return { ...plain, caption: joined(kind, size && plural(size, "node"), cost) };
  }
  if (box.kind !== "node") {
    return { ...plain, caption: joined(box.kind, shorten(tensorText(box.row), 56)) };
  }
  return {
    title: shorten(box.row.op, 36),
    caption: joined(plain.title !== box.row.op && plain.title, shapeText(box.row.outputs[0])),
    badge: joined(box.row.seconds && formatSeconds(box.row.seconds), box.tag),
    lines: embeddedLines(box),
  };
}

function closedSize(box) {
  const { title, caption, badge, lines } = (box.labels ??= labelsOf(box));
  const firstLine = (title.length + (badge ? badge.length + 1 : 0)) * TITLE_ADVANCE;
  const longest = Math.max(caption.length, ...lines.map(({ text }) => text.length));
  return {
    width: Math.ceil(Math.max(firstLine, longest * CAPTION_ADVANCE)) + (box.children ? 44 : 20),
    height: BOX_HEIGHT + (lines.length && lines.length * LINE_HEIGHT + 4),
  };
}

function toneOf(box) {
  if (isNested(box)) return "nested";
  if (!box.children && box.kind !== "node") return "terminal";
  if (isLeftOut(box)) return "fallback";
  if (box.kind === "node" && box.region !== null && !hasMacs(box)) return "fusible";
  return hasMacs(box) && !box.open ? "compute" : null;
}

function drawBox(box) {
  const { title, caption, badge, lines } = box.labels;
  const { x, y, width, height, open, children } = box;
  const [left, rx] = [children ? 34 : 10, toneOf(box) === "terminal" ? 14 : 7];
  const part = isProfiled ? secondsOf(box) / steppedSeconds : report.macs && box.macs / report.macs;
  const share = open || isIdle(box) ? 0 : Math.min(part, 1);
  const attributes = {
    class: classes("box", box.kind, toneOf(box), open && "open", isIdle(box) && "idle"),
    transform: `translate(${x} ${y})`,
    tabindex: -1,
    role: "button",
    "aria-label": boxName(box),
    ...(children && { "aria-expanded": open }),
    onclick: () => select(box),
    ondblclick: () => children && toggle(box),
    onfocus: () => {
      setTabStop(box);
      if (box.element.matches(":focus-visible")) keepInView(box);
    },
  };
  box.element = svg(
    "g",
    attributes,
    svg("title", {}, boxName(box)),
    Boolean(children && !open) && svg("rect", { class: "stack", x: 3, y: 3, width, height, rx }),
    svg("rect", { class: "body", width, height, rx }),
    svg("text", { x: left, y: 17 }, title),
    svg("text", { class: "caption", x: left, y: 31 }, caption),
    svg("text", { class: "badge", x: width - 8, y: 17 }, badge),
    lines.map((line, index) => drawLine(line, index, width)),
    share > 0 &&
      svg("rect", { class: "cost", x: 6, y: height - 5, width: (width - 12) * share, height: 2.5 }),
    Boolean(box.severity && (!open || box.findings.length)) &&
      svg("circle", { class: `flag ${box.severity}`, cx: width - 2, cy: 2, r: 5 }),
    Boolean(children) && drawToggle(box),
  );
  return box.element;
}

function drawLine(line, index, width) {
  const onclick = (event) => {
    if (!line.box) return;
    event.stopPropagation();
    select(line.box);
  };
  const y = BOX_HEIGHT - 5 + index * LINE_HEIGHT;
  line.element = svg(
    "g",
    { class: "embedded", onclick },
    svg("title", {}, line.box?.row.name ?? ""),
    svg("rect", { x: 6, y, width: width - 12, height: LINE_HEIGHT - 1, rx: 3 }),
    svg("text", { class: "caption", x: 10, y: y + 10 }, line.text),
  );
  return line.element;
}

function drawToggle(box) {
  const onclick = (event) => {
    event.stopPropagation();
    toggle(box);
  };
  return svg(
    "g",
    { class: "toggle", onclick, ondblclick: (event) => event.stopPropagation() },
    svg("circle", { cx: 18, cy: 20, r: 18 }), // Unseen, and large enough for a finger.
    svg("rect", { x: 9, y: 11, width: 18, height: 18, rx: 4 }),
    svg("path", { d: box.open ? "M13 20h10" : "M13 20h10M18 15v10" }),
  );
}

function drawEdge(edge) {
  const { source, target, kind, path, values } = edge;
  const fused = kind === "data" && Boolean(source.tag) && source.tag === target.tag;
  const idle = isIdle(source) || isIdle(target);
  const attributes = { class: classes("edge", kind, fused && "fused", idle && "idle"), d: path };
  edge.element = svg("path", attributes, svg("title", {}, shorten([...values].join(", "), 200)));
  return edge.element;
}

function drawGraph() {
  picture = layOut(closedSize);
  byId("scene").replaceChildren(
    svg("g", {}, picture.edges.map(drawEdge), picture.boxes.map(drawBox)),
  );
  const visible = ancestry(tabStop).findLast((box) => picture.boxes.includes(box));
  setTabStop(visible ?? picture.boxes[0] ?? null);
  highlight();
}

/** Mark the selection, its edges, and its members or the nodes that run as one with it. */
function highlight() {
  const tag = isGroup(selection) ? null : (selection?.tag ?? null);
  const members = new Set(selection?.members);
  for (const box of picture.boxes) {
    const holdsIt = selection?.inlined ? box.scope === selection : box.embedded?.includes(selection);
    box.element.classList.toggle("selected", box === selection || Boolean(holdsIt));
    box.element.classList.toggle("related", members.has(box) || (tag !== null && box.tag === tag));
    for (const line of box.labels.lines) {
      line.element.classList.toggle("selected", line.box === selection);
    }
  }
  for (const { element, source, target } of picture.edges) {
    element.classList.toggle("related", source === selection || target === selection);
  }
}

/** Open or close a group, and keep its button under the pointer. */
function toggle(group) {
  const { x, y } = group;
  group.open = !group.open;
  drawGraph();
  panBy((x - group.x) * view.scale, (y - group.y) * view.scale);
  group.element.focus({ preventScroll: true });
}
