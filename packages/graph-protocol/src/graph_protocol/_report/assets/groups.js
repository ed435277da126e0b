// Kernels, regions and operators. They have no box, but can be selected, searched and inspected.

/** `main` is the member that the view goes to. */
const group = (kind, row, members, main = members[0]) => ({
  kind,
  row,
  members,
  main,
  findings: [],
});

const isGroup = (box) => Boolean(box?.members);
