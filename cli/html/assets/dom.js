// Creates elements. Logged text always becomes a text node, and the page's policy forbids innerHTML.

const byId = (id) => document.getElementById(id);

// Control characters and bidirectional marks are escaped, as in the terminal.
const ACTIVE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function plain(text) {
  return String(text).replaceAll("\r\n", "\n").replace(ACTIVE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** `el("p.note", {title: "…"}, "text", [more])`. Children that are null or false are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child?.constructor === Object) Object.assign(element, child);
    else if (child || child === 0) element.append(plain(child));
  }
  return element;
}

/** Creates a folded section. Its body is built on first opening, so that long sessions load fast. */
function fold(selector, summary, makeBody, open = false) {
  const details = el(selector, el("summary", summary));
  const build = () => details.children.length === 1 && details.append(el("div.body", makeBody()));
  details.unbuiltBody = () => (details.children.length === 1 ? el("div", makeBody()) : null);
  details.unfold = () => (build(), (details.open = true));
  details.addEventListener("toggle", () => details.open && build());
  if (open) details.unfold();
  return details;
}

/** Returns all the text that an element would show if it were wholly unfolded. */
function fullText(element) {
  const bodies = [...element.querySelectorAll("details")].map((details) => details.unbuiltBody());
  return [element.textContent, ...bodies.filter(Boolean).map(fullText)].join("\n");
}

/** Replaces an element's children. It takes the same children as `el`. */
const fill = (id, ...children) => byId(id).replaceChildren(...el("div", children).childNodes);

const chip = (text, tone) => el(`span.chip.${tone}`, text);
const pre = (text, selector = "pre") => el(selector, { tabIndex: 0 }, text);
const facts = (rows) =>
  el("dl.facts", rows.map(([name, value]) => value && [el("dt", name), el("dd", value)]));

const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, all) => (all ? `${Math.round((100 * part) / all)}%` : "–");
const decimals = (cost) => (cost >= 1 || !cost ? 2 : cost >= 0.0001 ? 4 : 6);
const dollars = (cost) => (cost === null ? "unknown" : `$${cost.toFixed(decimals(cost))}`);
const spending = ({ cost, unpriced }) =>
  unpriced ? (cost ? `over ${dollars(cost)}` : "unknown") : dollars(cost);
const firstLine = (text) => text.slice(0, 400).trim().split("\n")[0];
const when = (ts) =>
  new Date(ts).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

function lasted(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  const minutes = Math.round(ms / 60_000);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
