// Shows the page that the address names, keeps a live one current, and answers keys and clicks.

const POLL = 2000;
const status = document.querySelector("#status");
let shown = "", visit = 0, timer, entry; // `entry` names the step of the history that is on the screen

// Filters are in the address, so only the other lists belong to the place.
function keepPlace() {
  if (entry) sessionStorage[entry] = JSON.stringify(placeNow("form:not([data-instant]) select"));
}

function finish(html) {
  shown = html;
  document.title = `${main.querySelector("h1")?.firstChild?.textContent.trim() ?? ""} · metaharness`;
  drawCharts(main);
}

// A page that is new opens at its top, or at the turn that its address names.
async function arrive(turn, field) {
  const wanted = all(".turn").filter((each) => parsed(each.dataset.page)[1].n === turn);
  wanted.forEach((each) => (each.open = true));
  await fillOpen();
  const target = wanted[0]?.firstChild ?? main.querySelector("#target");
  (target ?? all("form[data-instant] [id]").find((each) => each.id === field) ?? main).focus({ preventScroll: true });
  scrollTo(0, 0);
  if (target && target.getBoundingClientRect().top > innerHeight / 2) target.scrollIntoView();
}

async function enter(html, view, { turn, ...query }) {
  const field = document.activeElement.id;
  entry = undefined;
  if (!history.state) history.replaceState(`place ${Math.random()}`, "");
  const own = history.state;
  main.innerHTML = html;
  finish(html);
  if (packed) markMissing();
  if (packed && view === "episodes" && html !== MISSING) await filterHere(query);
  if (own !== history.state) return;
  main.focus({ preventScroll: true });
  await (sessionStorage[own] ? goBackTo(JSON.parse(sessionStorage[own])) : arrive(turn, field));
  if (own === history.state) entry = own;
}

async function show(again) {
  clearTimeout(timer);
  const own = ++visit, start = performance.now();
  const [view, query] = parsed(location.hash);
  const asked = packed && view === "episodes" ? { at: query.at } : { ...query, turn: "" };
  const slow = again || packed || setTimeout(() => (status.textContent = "Reading the traces…"), 300);
  const html = await load(address(view, asked)).catch(() => null);
  clearTimeout(slow);
  const content = again && html !== null && html !== shown && (await refreshed(html));
  if (own !== visit) return;
  if (!packed) status.textContent = html === null ? "The server has stopped." : "";
  if (content) {
    morphTo(content);
    finish(html);
    await fillOpen();
  } else if (html !== null && !again) {
    await enter(html, view, query);
  }
  if (own !== visit) return;
  main.dataset.shown = location.hash;
  if (!packed && (html === null || !main.querySelector("[data-final]"))) {
    timer = setTimeout(() => show(again || html !== null), Math.max(POLL, 5 * (performance.now() - start)));
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  document.querySelector("#theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
  drawCharts(main);
}

function submit(form) {
  location.hash = address(form.dataset.view, Object.fromEntries(new FormData(form)));
}

function step(by) {
  const stops = all(".turn > summary, tr:not([hidden]) td:nth-child(-n+2) > a[href]");
  const following = stops.findIndex((each) => document.activeElement.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_FOLLOWING);
  const here = stops.indexOf(document.activeElement);
  stops[here >= 0 ? here + by : following - (by < 0)]?.focus();
}

const KEYS = {
  j: () => step(1),
  k: () => step(-1),
  n: () => main.querySelector("#next")?.click(),
  p: () => main.querySelector("#previous")?.click(),
  "/": () => main.querySelector("[type=search]")?.focus(),
};

history.scrollRestoration = "manual";
addEventListener("hashchange", () => (keepPlace(), show(false)));
addEventListener("pagehide", keepPlace);
main.addEventListener("submit", (event) => (event.preventDefault(), submit(event.target)));
main.addEventListener("change", ({ target }) => target.matches("[data-instant] select") && submit(target.form));
main.addEventListener("toggle", ({ target }) => target.matches(".turn[open]") && fill(target), true);
main.addEventListener("click", ({ target }) => {
  const turn = target.closest(".turn > summary")?.parentElement;
  if (turn && !turn.open) {
    const [view, query] = parsed(location.hash);
    history.replaceState(history.state, "", `#${address(view, { ...query, turn: parsed(turn.dataset.page)[1].n })}`);
  }
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") main.focus({ preventScroll: true });
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (Object.hasOwn(KEYS, event.key)) event.preventDefault(), KEYS[event.key]();
});
document.querySelector("#theme").addEventListener("click", () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  localStorage.theme = document.documentElement.dataset.theme;
});
setTheme(localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
show(false);
