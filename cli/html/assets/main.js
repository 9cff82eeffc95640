// Draws the page and binds its keys.

drawSummary();
drawPlots();
drawTimeline();
drawOutline();

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
}

const inspectSeq = (seq) => inspect(positionAt(session.events, seq));

function followLink() {
  const { task, seq } = linked();
  if (task !== shownTask) scrollTo(0, 0), location.reload();
  else if (seq) inspectSeq(Number(seq));
}

function move(direction) {
  select(neighbour(direction), { block: "nearest" });
  if (inspected !== null && current) inspectSeq(current.item.seq);
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  o: () => current && toggle(current),
  i: () => inspectSeq(current?.item.seq ?? 1),
  "[": () => inspected !== null && inspect(inspected - 1),
  "]": () => inspected !== null && inspect(inspected + 1),
  "/": () => (byId("search").focus(), byId("search").select()),
  t: switchTheme,
  "?": () => byId("keys").showModal(),
  Escape: () => (inspected !== null ? closeInspector() : endSearch()),
};

function endSearch() {
  search("");
  byId("search").blur();
  select(current);
}

addEventListener("keydown", (event) => {
  if (event.metaKey || event.ctrlKey !== event.altKey || byId("keys").open) return; // Ctrl with Alt is AltGr.
  if (event.target === byId("search") && event.key !== "Escape") {
    if (event.key === "Enter") nextMatch(event.shiftKey ? -1 : 1);
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});
addEventListener("hashchange", followLink);
byId("timeline").addEventListener("focusin", ({ target }) => makeCurrent(target.closest("article")));
byId("search").oninput = ({ target }) => search(target.value);
byId("theme").onclick = switchTheme;
byId("help").onclick = KEYS["?"];
followLink();
