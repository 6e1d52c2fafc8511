// Takes an address to its page: from the server, or from the packs of a report.

const main = document.querySelector("main");
const all = (selector) => [...main.querySelectorAll(selector)];
const packed = JSON.parse(document.querySelector("#packed")?.textContent ?? "null");
const MISSING = "<h1>This is not in the report</h1><p>It holds only some traces, and by default none of test.</p>";
const unpacked = new Map();

const encoded = (text) =>
  encodeURIComponent(text).replace(/[!'()*]/g, (c) => `%${c.charCodeAt(0).toString(16).toUpperCase()}`).replaceAll("%2F", "/");

function address(view, query) {
  const pairs = Object.entries(query).filter(([, value]) => value).sort(([a], [b]) => (a < b ? -1 : 1));
  return [view, pairs.map(([name, value]) => `${name}=${encoded(value)}`).join("&")].filter(Boolean).join("?");
}

function parsed(link) {
  const [view, query] = link.replace(/^#/, "").split("?");
  return [view || "runs", Object.fromEntries(new URLSearchParams(query))];
}

function unpack(number) {
  if (!unpacked.has(number)) {
    const bytes = Uint8Array.from(atob(packed.packs[number]), (c) => c.charCodeAt(0));
    const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpacked.set(number, new Response(text).json());
  }
  return unpacked.get(number);
}

const inReport = (link) => Object.hasOwn(packed.where, link);

async function load(link) {
  if (!packed) return (await fetch(`/${location.pathname.split("/")[1]}/page/${link}`)).text();
  return inReport(link) ? (await unpack(packed.where[link]))[link] : MISSING;
}

// A turn's body is a page of its own, which is loaded when the turn is opened.
async function fill(turn) {
  if (turn.querySelector(".body")) return;
  const html = await load(turn.dataset.page.slice(1)).catch(() => null);
  if (html !== null && !turn.querySelector(".body")) turn.insertAdjacentHTML("beforeend", `<div class="body">${html}</div>`);
}

const fillOpen = () => Promise.all(all(".turn[open]").map(fill));

// A report has no server, so its one list of a folder's episodes is filtered here, as traces.py does.
async function filterHere({ at, text = "", ...wanted }) {
  for (const field of all("form[data-instant] :is(select, [type=search])")) {
    field.value = { text, ...wanted }[field.name] ?? "";
  }
  const rows = all(".episodes tbody tr"), sought = text.toUpperCase().trim().replace(/\s+/g, " ");
  const counter = main.querySelector("#count"); // the reader may leave before the packs are read
  const sealed = !wanted.split && rows.some((row) => row.dataset.split !== "test");
  let count = 0, absent = 0;
  for (const row of rows) {
    let fits = Object.entries(wanted).every(([name, value]) => row.dataset[name] === value);
    if (sought && sealed && row.dataset.split === "test") fits = false;
    if (sought && fits) {
      const words = address("words", parsed(row.querySelector("a").dataset.link)[1]);
      absent += !inReport(words);
      fits = inReport(words) && (await load(words)).includes(sought);
    }
    row.hidden = !fits;
    count += fits;
  }
  const unsearched = absent ? ` Not searched, as they are not in the report: ${absent}.` : "";
  if (sought || Object.keys(wanted).length) counter.textContent = `Episodes that match: ${count}.${unsearched}`;
}

function markMissing() {
  for (const link of all('a[href^="#trace"], a[href^="#pair"]')) {
    link.dataset.link = link.getAttribute("href").slice(1);
    if (!inReport(link.dataset.link)) {
      link.removeAttribute("href");
      link.title = "This trace is not in the report.";
    }
  }
}
