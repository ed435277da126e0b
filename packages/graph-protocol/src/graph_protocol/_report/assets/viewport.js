// Pan and zoom. A point of the picture appears at `point * scale + (x, y)`.

const MIN_SCALE = 0.01;
const MAX_SCALE = 4;
const READABLE_SCALE = 0.85;
const DRAG_THRESHOLD = 4;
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
  // The middle of a wide picture may be empty, but the place of its topmost box is not.
  const [topmost] = [...root.children].sort((a, b) => a.y - b.y);
  const x = spare < 0 && topmost ? clamp(width / 2 - topmost.rank.x * scale, spare, 0) : spare / 2;
  setView({ x, y: Math.max((height - root.height * scale) / 2, 0), scale });
}

/** Bring the top of `box` into the part of the canvas that the details leave free. */
function centerOn(box) {
  const { width, height } = canvasBounds();
  const scale = Math.max(view.scale, READABLE_SCALE);
  const middle = Math.max((width - byId("details").offsetWidth) / 2, width / 4);
  setView({ x: middle - (box.x + box.width / 2) * scale, y: height / 3 - box.y * scale, scale });
}

function enablePanAndZoom() {
  const canvas = byId("canvas");
  let grip = null;
  canvas.addEventListener("pointerdown", (event) => {
    grip = { x: event.clientX, y: event.clientY, viewX: view.x, viewY: view.y };
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons) grip = null;
    if (!grip) return;
    const [dx, dy] = [event.clientX - grip.x, event.clientY - grip.y];
    // The capture also keeps the end of a drag from counting as a click on a box.
    if (Math.hypot(dx, dy) > DRAG_THRESHOLD) canvas.setPointerCapture(event.pointerId);
    setView({ x: grip.viewX + dx, y: grip.viewY + dy });
  });
  const onWheel = (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return panBy(-event.deltaX, -event.deltaY);
    const { left, top } = canvasBounds();
    const factor = Math.exp(-clamp(event.deltaY, -25, 25) / 100);
    zoomBy(factor, event.clientX - left, event.clientY - top);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
  byId("zoom-in").addEventListener("click", () => zoomBy(1.3));
  byId("zoom-out").addEventListener("click", () => zoomBy(1 / 1.3));
  byId("fit").addEventListener("click", () => fitView());
}
