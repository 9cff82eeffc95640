// Draws the place that the address names, and binds the page's keys and controls.

/** Returns the part of a place that exists, and a message about any part that does not. */
function checked(wanted) {
  if (wanted.unknown) return [{ task: 0 }, `This page has no place called "${wanted.unknown}".`];
  const log = logs[wanted.task];
  if (log === undefined) return [{ task: 0 }, `This session has no task ${wanted.task}.`];
  if (log === null) return [{ task: 0 }, `The log of task ${wanted.task} is missing or damaged.`];
  const last = log.events.at(-1).seq;
  for (const name of ["event", "row", "from", "to"].filter((name) => (wanted[name] ?? null) !== null)) {
    const seq = Number(wanted[name]);
    const isInLog = Number.isInteger(seq) && seq >= 1 && seq <= last;
    if (name === "from" || name === "to" ? isInLog || seq === 0 : eventAt(seq, log)) continue;
    return [{ task: wanted.task }, isInLog
      ? `Event ${seq} is a streamed piece of a reply. The page has only whole replies.`
      : `There is no event ${wanted[name]}. The events run from 1 to ${last}.`];
  }
  return [wanted, ""];
}

function show(wanted) {
  const previous = place;
  if (previous) rememberPosition();
  const [next, problem] = checked(wanted);
  place = next;
  Object.assign(byId("problem"), { textContent: plain(problem), hidden: !problem });
  const isFiles = place.view === "files";
  byId("timeline").hidden = isFiles;
  byId("files").hidden = !isFiles;
  document.body.className = isFiles ? "browsing" : isFiltered() ? "filtering" : "";
  const isNewLog = session !== logs[place.task];
  if (isNewLog) {
    session = logs[place.task];
    for (const draw of [drawSummary, drawPlots, drawOutline, drawFilters]) draw();
  }
  if (isFiles || !previous || listKey(previous) !== listKey(place)) {
    updateFilters();
    (isFiles ? drawFiles : drawTimeline)();
  }
  if (isNewLog || previous.event !== place.event) drawInspector();
  const position = restorePosition();
  const isReload = !previous && position && performance.getEntriesByType("navigation")[0]?.type !== "navigate";
  if (problem) scrollTo(0, 0);
  else if (isFiles || isReload) return;
  else if (place.row) select(rowAt(Number(place.row)));
  else if (place.event && (!previous || position?.event !== place.event)) reveal(rowAt(place.event));
}

/** Makes a row the current one, and scrolls only if it is off the screen. */
function reveal(row) {
  if (!row || row.hidden) return;
  makeCurrent(row);
  if (rowInView() !== row) select(row, { focus: false, block: "center" });
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = remembered.theme = theme;
}

function switchTheme() {
  const isDark = remembered.theme ? remembered.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  setTheme(isDark ? "light" : "dark");
}

function move(direction) {
  select(neighbour(direction), { block: "nearest" });
  if (place.event && current?.item.log === session) go({ event: current.item.seq }, { replace: true });
}

function inspectRow() {
  const item = rowInView()?.item;
  if (item && item.log !== session) location.hash = item.row.key;
  else go({ event: item?.seq ?? 1 });
}

/** Ends the search and the filters, and stays at the row that the reader had chosen. */
function clearFilters() {
  const chosen = current;
  byId("search").blur();
  go({ only: null, file: null, find: null });
  if (chosen?.isConnected && place.view !== "files") select(chosen);
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  o: () => current && toggle(current),
  i: inspectRow,
  "[": () => stepInspector(-1),
  "]": () => stepInspector(1),
  "/": () => (byId("search").focus(), byId("search").select()),
  f: () => go({ view: place.view === "files" ? null : "files" }),
  t: switchTheme,
  "?": () => byId("keys").showModal(),
  Escape: () => (place.event ? closeInspector() : isFiltered() ? clearFilters() : byId("search").blur()),
};

addEventListener("keydown", (event) => {
  if (event.metaKey || event.ctrlKey !== event.altKey || byId("keys").open) return; // Ctrl with Alt is AltGr.
  if (event.target.matches("#search, select") && event.key !== "Escape") {
    if (event.key === "Enter" && event.target === byId("search")) nextMatch(event.shiftKey ? -1 : 1);
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});
addEventListener("hashchange", () => show(parsePlace(location.hash)));
addEventListener("pagehide", storeForReload);
byId("timeline").addEventListener("focusin", ({ target }) => makeCurrent(target.closest("article")));
byId("search").oninput = ({ target }) => go({ view: null, find: target.value }, { replace: Boolean(place.find) });
byId("file").onchange = ({ target }) => go({ file: target.value });
byId("net").onchange = ({ target }) => go({ show: !target.checked && "all" }, { replace: true });
for (const button of byId("views").children) button.onclick = () => go({ view: button.value });
for (const button of byId("modes").children) button.onclick = () => go({ show: button.value });
byId("clear").onclick = clearFilters;
byId("theme").onclick = switchTheme;
byId("help").onclick = KEYS["?"];

history.scrollRestoration = "manual";
setTheme(remembered.theme);
show(parsePlace(location.hash));
