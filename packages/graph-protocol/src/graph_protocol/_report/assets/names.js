// Shortening names without making two of them look alike. `names.py` does the same for a terminal.

// A run of letters or of digits, with the separator before it.
const WORD = /[^\p{L}\p{N}]?(?:\p{L}{1,12}|\p{N}{1,12})|./gsu;
const MAX_NAME = 400;

/**
 * Each name with words left out until it fits `width`. The words at which names part ways always
 * stay, as in `…0/query` and `…1/query`. Of the others, those nearest the end stay.
 */
function abbreviate(names, width) {
  const split = names.map((name) => name.match(WORD) ?? []);
  const trie = new Map();
  for (const words of split) {
    let level = trie;
    for (const word of [...words, ""]) {
      if (!level.has(word)) level.set(word, new Map());
      level = level.get(word);
    }
  }
  return split.map((words) => shorten(fitWords(words, trie, width), 3 * width));
}

function fitWords(words, trie, width) {
  if (words.join("").length <= width) return words.join("");
  const kept = words.map((word) => {
    const forks = trie.size > 1;
    trie = trie.get(word);
    return forks;
  });
  const spell = (marks) =>
    words.map((word, i) => (marks[i] ? word : i === 0 || marks[i - 1] ? "…" : "")).join("");
  for (let index = words.length - 1; index >= 0; index--) {
    if (spell(kept.with(index, true)).length > width && kept.includes(true)) break;
    kept[index] = true;
  }
  return spell(kept);
}

/** `name` without the start that it shares with its scope: `attn` for `h.0.attn` in `h.0`. */
function relativeName(name, scope) {
  const start = name.indexOf(scope);
  const rest = name.slice(start + scope.length);
  return scope && start >= 0 && /^[./]./s.test(rest) ? rest.slice(1) : name;
}

/** A name for a table, where it is whole and wraps after its separators. */
function wrapping(name) {
  const parts = shorten(name, MAX_NAME).split(/(?<=[/._])(?=\D)/);
  return parts.flatMap((part, index) => (index ? [html("wbr", {}), part] : [part]));
}
