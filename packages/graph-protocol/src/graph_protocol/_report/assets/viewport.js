// Pan and zoom. A point of the picture appears at `point * scale + (x, y)`.

const MIN_SCALE = 0.01;
const MAX_SCALE = 4;
const READABLE_SCALE = 0.85;
const ZOOM_STEP = 1.3;
const DRAG_THRESHOLD = 6;
const VIEW_MARGIN = 16;
const view = { x: 0, y: 0, scale: 1 };

function setView(change) {
  const { x, y, scale } = Object.assign(view, change);
  byId("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

const canvasBounds = () => byId("canvas").getBoundingClientRect();

function panBy(dx, dy) {
  setView({ x: view.x + dx, y: view.y + dy });
}

/** Zoom about a point of the canvas, by default its middle. */
function zoomBy(factor, x = canvasBounds().width / 2, y = canvasBounds().height / 2) {
  const scale = clamp(view.scale * factor, MIN_SCALE, MAX_SCALE);
  const ratio = scale / view.scale;
  setView({ x: x - (x - view.x) * ratio, y: y - (y - view.y) * ratio, scale });
}

/** Show the whole picture, or its start if all of it would need a scale below `minScale`. */
function fitView(minScale = MIN_SCALE) {
  const { width, height } = canvasBounds();
  const scale = clamp(Math.min(width / root.width, height / root.height), minScale, 1);
  const spare = width - root.width * scale;
  // The middle of a wide picture may be empty, so aim at the largest box of its top.
  const onTop = picture.boxes.filter((box) => !box.open && box.y * scale < height);
  const [aim] = largestFirst(onTop, (box) => (isIdle(box) ? 0 : box.size));
  const x = spare < 0 && aim ? clamp(width / 2 - aim.rank.x * scale, spare, 0) : spare / 2;
  setView({ x, y: Math.max((height - root.height * scale) / 2, 0), scale });
}

/** The size of the canvas that the details leave free. They lie at its right, or at its foot. */
function freeArea() {
  const { left, top, width, height } = canvasBounds();
  if (byId("details").hidden) return { width, height };
  const panel = byId("details").getBoundingClientRect();
  const isSheet = panel.width > width * 0.8;
  return isSheet ? { width, height: panel.top - top } : { width: panel.left - left, height };
}

/** Bring the top of `box` into the free area, at a size that can be read. */
function centerOn(box) {
  const { width, height } = freeArea();
  const scale = Math.max(view.scale, READABLE_SCALE);
  setView({ x: width / 2 - (box.x + box.width / 2) * scale, y: height / 3 - box.y * scale, scale });
  keepInView(box);
}

/** Pan as little as shows `box`, or its top left corner if it is too large. */
function keepInView(box) {
  const { width, height } = freeArea();
  const shift = (start, extent, room) =>
    Math.max(Math.min(room - VIEW_MARGIN - start - extent, 0), VIEW_MARGIN - start);
  panBy(
    shift(box.x * view.scale + view.x, box.width * view.scale, width),
    shift(box.y * view.scale + view.y, (box.open ? HEADER_HEIGHT : box.height) * view.scale, height),
  );
}

/** One pointer drags the picture. Two also zoom it, about the point between them. */
function enableGestures(canvas) {
  const pointers = new Map();
  const grip = () => {
    const { left, top } = canvasBounds();
    const [a, b = a] = pointers.values();
    const span = Math.hypot(a.x - b.x, a.y - b.y);
    return { x: (a.x + b.x) / 2 - left, y: (a.y + b.y) / 2 - top, span };
  };
  canvas.addEventListener("pointerdown", ({ pointerId, isPrimary, clientX: x, clientY: y }) => {
    if (isPrimary) pointers.clear();
    pointers.set(pointerId, { x, y, travel: 0 });
  });
  canvas.addEventListener("pointermove", ({ pointerId, buttons, clientX: x, clientY: y }) => {
    const last = pointers.get(pointerId);
    if (!last || !buttons) return;
    const before = grip();
    const travel = last.travel + Math.hypot(x - last.x, y - last.y);
    pointers.set(pointerId, { x, y, travel });
    // The capture also keeps the end of a drag from counting as a click on a box.
    if (travel > DRAG_THRESHOLD) canvas.setPointerCapture(pointerId);
    const after = grip();
    panBy(after.x - before.x, after.y - before.y);
    if (before.span) zoomBy(after.span / before.span, after.x, after.y);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    addEventListener(type, ({ pointerId }) => pointers.delete(pointerId));
  }
}

function enablePanAndZoom() {
  const canvas = byId("canvas");
  enableGestures(canvas);
  const onWheel = (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return panBy(-event.deltaX, -event.deltaY);
    const { left, top } = canvasBounds();
    const factor = Math.exp(-clamp(event.deltaY, -25, 25) / 100);
    zoomBy(factor, event.clientX - left, event.clientY - top);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
  byId("zoom-in").addEventListener("click", () => zoomBy(ZOOM_STEP));
  byId("zoom-out").addEventListener("click", () => zoomBy(1 / ZOOM_STEP));
  byId("fit").addEventListener("click", () => fitView());
}
