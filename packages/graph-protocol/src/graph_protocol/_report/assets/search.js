// Finding boxes, kernels and regions by their words.

const searchable = () => [...scopeBoxes, ...tensorBoxes, ...nodeBoxes, ...kernels, ...regions];

/** What a box is: an operator, a module's class, or else its kind. */
const kindOf = ({ kind, row }) => row.op ?? ((row.kind === "module" && row.note) || row.kind) ?? kind;

/** The words that a box is found by, from the one that says most. */
function wordsOf(box) {
  const { kind, row, tag } = box;
  if (kind === "node") return [row.name, row.op, ...row.outputs.map((tensor) => tensor.name)];
  if (kind === "kernel") return [box.title, tag ?? row.runner, row.name];
  return row.kind === "module" && row.note ? [row.name, row.note] : [row.name];
}

/** 0 for no match. A whole word beats the last part of a path, which beats a start, and any part. */
function closeness(word, query) {
  if (word === query) return 4;
  if (word.endsWith(query) && /[./:]/.test(word.at(-query.length - 1))) return 3;
  return word.startsWith(query) ? 2 : Number(word.includes(query));
}

/** The closest matches first. Of equals, a name comes before other words, and what runs first. */
function search(text) {
  const query = text.toLowerCase();
  const scored = searchable().map((box) => {
    const each = wordsOf(box).map((word) => closeness(word.toLowerCase(), query));
    const best = Math.max(...each);
    const isName = best === 4 && each[0] === best;
    return { box, score: best && 4 * best + 2 * isName + !isIdle(box) };
  });
  const found = scored.filter(({ score }) => score);
  return largestFirst(found, ({ score }) => score).map(({ box }) => box);
}

function enableSearch() {
  const [input, popup] = [byId("search"), byId("matches")];
  let matches = [];
  let next = 0;
  const choose = (box) => {
    reveal(box);
    popup.hidden = true;
  };
  const cells = (box) => [
    link(boxName(box), () => choose(box)),
    muted(shorten(kindOf(box), 20)),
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
    if (event.key === "ArrowDown" && !popup.hidden) popup.querySelector("button")?.focus();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === input || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    input.focus();
    input.select();
  });
  byId("canvas").addEventListener("pointerdown", () => (popup.hidden = true));
}
