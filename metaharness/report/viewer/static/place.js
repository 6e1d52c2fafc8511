// Keeps the reader's place: while a live page changes, and on the way back to an earlier one.

const PARTS = "a, button, summary, details, input, select, .scroll, [tabindex]";

// An element is known by the nearest id and its position under that, so new rows do not move it.
const partsOf = (holder) => [...holder.querySelectorAll(PARTS)].filter((each) => each.closest("[id]") === holder);

function markOf(element) {
  const holder = element.closest("[id]");
  return [holder.id, element === holder ? -1 : partsOf(holder).indexOf(element)];
}

function marked([id, position]) {
  const holder = document.getElementById(id);
  return holder && position >= 0 ? partsOf(holder)[position] : holder;
}

// The focused element if it is in view, or else the first that is, with its distance from the top.
function anchor() {
  for (const element of scrollY ? [...all(":focus"), ...all("[id]")] : []) {
    const { top, height } = element.getBoundingClientRect();
    if (height && top >= 0 && top < innerHeight) return [markOf(element), top];
  }
}

function placeNow(lists) {
  return {
    top: scrollY,
    anchor: anchor(),
    focus: all(":focus").map(markOf),
    open: all("details[open]").map(markOf).map(String),
    chosen: all(lists).map((each) => [markOf(each), each.value]),
    across: all(".scroll").map((each) => [markOf(each), each.scrollLeft]),
  };
}

function settle({ anchor: [mark, top] = [], focus, chosen, across }) {
  for (const [list, value] of chosen.map(([each, value]) => [marked(each), value])) {
    if (list?.value !== value && [...(list?.options ?? [])].some((each) => each.value === value)) list.value = value;
  }
  for (const [each, left] of across) marked(each)?.scrollTo({ left });
  for (const each of focus) marked(each)?.focus({ preventScroll: true });
  const moved = mark && marked(mark)?.getBoundingClientRect().top - top;
  if (Math.abs(moved) >= 1) scrollBy(0, moved);
}

async function goBackTo(place) {
  const reopen = () => all("details").forEach((each) => (each.open = place.open.includes(String(markOf(each)))));
  reopen();
  await fillOpen();
  reopen(); // those inside the turns
  scrollTo(0, place.top);
  settle(place);
}

// The page anew, with the body of each turn that the reader has opened and that has since grown.
async function refreshed(html) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  const grown = all(".turn:has(.body)").flatMap(({ id, dataset }) => {
    const turn = content.getElementById(id);
    return turn && turn.dataset.stamp !== dataset.stamp ? [turn] : [];
  });
  await Promise.all(grown.map(fill));
  return content;
}

// Only what is new changes. What the reader has opened, chosen or typed stays.
function morphTo(content) {
  const place = placeNow("select");
  const beforeNodeMorphed = (old, fresh) => {
    if (old.dataset?.chart && fresh.dataset.chart) return (old.dataset.chart = fresh.dataset.chart), false;
    return !(old.dataset?.stamp && old.id === fresh.id && old.dataset.stamp === fresh.dataset.stamp);
  };
  const beforeAttributeUpdated = (name, element) =>
    !["open", "selected"].includes(name) && !(name === "value" && element.type === "search");
  Idiomorph.morph(main, content.childNodes, { morphStyle: "innerHTML", callbacks: { beforeNodeMorphed, beforeAttributeUpdated } });
  settle(place);
}
