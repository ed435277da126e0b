// Getting to a box: by selecting it, by its address, and by the keyboard.

const NO_SELECTION = "#overview";
const KEY_PAN = 80;
const NARROWEST_VIEW = 360;

let selection = null;

const addresses = new Map();
const boxesByAddress = new Map();

/** An address is `#kind=name`, with `&n=2` and so on for later boxes of the same name. */
function assignAddresses(boxes) {
  const plain = (box) => `#${new URLSearchParams([[box.kind, boxName(box)]])}`;
  for (const [address, sharing] of groupBy(boxes, plain)) {
    sharing.forEach((box, index) => {
      addresses.set(box, index ? `${address}&n=${index + 1}` : address);
      boxesByAddress.set(addresses.get(box), box);
    });
  }
}

/** The address in the location bar, spelled as `assignAddresses` does even if it was typed. */
const addressedBox = () =>
  boxesByAddress.get(`#${new URLSearchParams(location.hash.slice(1))}`) ?? null;

function select(box) {
  selection = box;
  showDetails(box);
  highlight();
  if (box !== addressedBox()) location.hash = addresses.get(box) ?? NO_SELECTION;
}

/** Select `box`, open the scopes around it, and bring it into view. A group shows its members. */
function reveal(box) {
  const shown = drawnAs(isGroup(box) ? (box.main ?? root) : box);
  // An operator's nodes lie all over the model, so only its costliest is shown.
  const others = isGroup(box) && box.kind !== "operator" ? box.members.slice(0, MAX_CHILDREN) : [];
  for (const each of [shown, ...others]) {
    for (const outer of ancestry(drawnAs(each)).slice(0, -1)) outer.open = true;
  }
  // The link that was followed may be about to go, with the panel that holds it.
  const losesFocus = byId("stage").contains(document.activeElement);
  drawGraph();
  select(box);
  if (shown === root) fitView(READABLE_SCALE);
  else centerOn(shown);
  if (shown !== root) setTabStop(shown);
  if (losesFocus) tabStop?.element.focus({ preventScroll: true });
  byId("graph").scrollIntoView({ block: "nearest" });
}

const boxLink = (box, text = boxName(box)) => link(text, () => reveal(box), boxName(box));

function followAddress() {
  const box = addressedBox();
  if (box === selection) return;
  if (box) reveal(box);
  else select(null);
}

/** The one box that Tab stops at. The arrow keys move on from there. */
let tabStop = null;

function setTabStop(box) {
  tabStop?.element.setAttribute("tabindex", -1);
  tabStop = box;
  tabStop?.element.setAttribute("tabindex", 0);
}

/** The box before or after `box` in running order. */
const stepFrom = (box, step) => picture.boxes[picture.boxes.indexOf(box) + step];

/** The nearest box that an edge leads to from `box`, or failing that the next in that direction. */
function follow(box, near, far, step) {
  const ends = picture.edges.filter((edge) => edge[near] === box).map((edge) => edge[far]);
  const distance = (other) => Math.hypot(other.rank.x - box.rank.x, other.y - box.y);
  const [nearest] = ends.sort((a, b) => distance(a) - distance(b));
  return (!box.open && nearest) || stepFrom(box, step);
}

function moveFocus(box) {
  box?.element.focus({ preventScroll: true });
}

const GRAPH_KEYS = {
  ArrowDown: (box) => moveFocus(follow(box, "source", "target", 1)),
  ArrowUp: (box) => moveFocus(follow(box, "target", "source", -1)),
  ArrowRight: (box) => moveFocus(stepFrom(box, 1)),
  ArrowLeft: (box) => moveFocus(stepFrom(box, -1)),
  Home: () => moveFocus(picture.boxes[0]),
  End: () => moveFocus(picture.boxes.at(-1)),
  Enter: (box) => (box.children ? toggle(box) : select(box)),
  " ": (box) => select(box),
  "+": () => zoomBy(ZOOM_STEP),
  "=": () => zoomBy(ZOOM_STEP),
  "-": () => zoomBy(1 / ZOOM_STEP),
  0: () => fitView(),
};
const PAN_KEYS = { ArrowDown: [0, -1], ArrowUp: [0, 1], ArrowRight: [-1, 0], ArrowLeft: [1, 0] };

function enableKeyboard() {
  byId("canvas").addEventListener("keydown", (event) => {
    const { key, shiftKey, altKey, ctrlKey, metaKey } = event;
    // Those are the browser's, such as Alt + Left for Back.
    if (altKey || ctrlKey || metaKey || !tabStop || !Object.hasOwn(GRAPH_KEYS, key)) return;
    event.preventDefault();
    if (shiftKey && key in PAN_KEYS) panBy(...PAN_KEYS[key].map((sign) => sign * KEY_PAN));
    else GRAPH_KEYS[key](tabStop);
  });
  document.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    if (byId("stage").contains(document.activeElement)) moveFocus(tabStop);
    byId("matches").hidden = true;
    select(null);
  });
}

function showGraph() {
  const folds = (group) =>
    (group.children ?? []).filter((box) => box.kind === "fold").flatMap((f) => [f, ...folds(f)]);
  assignAddresses([...searchable(), ...operators, ...scopeBoxes.flatMap(folds)]);
  const measureWidth = () => (layOut(closedSize), root.width);
  openFirstView(measureWidth, Math.max(canvasBounds().width, NARROWEST_VIEW) / READABLE_SCALE);
  drawGraph();
  enablePanAndZoom();
  enableSearch();
  enableKeyboard();
  byId("collapse").addEventListener("click", () => {
    closeAll(root);
    drawGraph();
    select(null);
    fitView(READABLE_SCALE);
  });
  addEventListener("hashchange", followAddress);
  // In a notebook the frame may have no size yet.
  const observer = new ResizeObserver(() => {
    if (!canvasBounds().width) return;
    observer.disconnect();
    if (!selection) fitView(READABLE_SCALE);
    followAddress();
  });
  observer.observe(byId("stage"));
}
