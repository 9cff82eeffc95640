// Lays out the rows of a log in order, and moves among them.

const NEAR_ROWS = 60; // More than fit on a screen.

/** Returns the element with a log's rows. It is drawn once, and keeps what the reader unfolded. */
function timelineOf(log) {
  if (log.timeline) return log.timeline;
  log.timeline = el(log.items.length > 200 ? "div.long" : "div");
  let branch = null;
  for (const item of log.items) {
    restoreFolds((item.row = drawRow(item)));
    if (!item.abandoned) branch = null;
    else if (!branch) log.timeline.append((branch = el("section.branch", el("h2.label", "Abandoned branch"))));
    (branch ?? log.timeline).append(item.row);
  }
  return log.timeline;
}

const shownRows = () => [...document.querySelectorAll("#timeline:not([hidden]) article:not([hidden])")];

/** Returns the row of an event. A call's row also stands for its output, changes and result. */
function rowAt(seq) {
  const call = session.items.find((item) => item.finished === seq || item.seq === writerAt(seq)?.row);
  // A request belongs with the reply or the failure that follows it.
  const answer = eventAt(seq)?.type === "model_requested" && session.items.find((item) => item.seq > seq);
  return (call || answer || entryAt(session.items, seq))?.row;
}

let current = null;

function makeCurrent(row) {
  current?.classList.remove("current");
  current = row;
  row?.classList.add("current");
}

/** Gives the rows around one their real heights. In a long session, the others are estimates. */
function layOutAround(row) {
  const rows = shownRows();
  const at = rows.indexOf(row);
  for (const near of rows.slice(Math.max(0, at - NEAR_ROWS), at + NEAR_ROWS)) near.classList.add("near");
}

function select(row, { focus = true, block = "start" } = {}) {
  if (!row) return;
  makeCurrent(row);
  layOutAround(row);
  row.scrollIntoView({ block });
  if (focus) row.focus({ preventScroll: true });
}

/** Goes to an event's row in the whole timeline. An open event panel follows. */
function goToRow(seq) {
  go({ view: null, only: null, file: null, find: null, event: place.event && seq }, { replace: !isFiltered() });
  select(rowAt(seq));
}

/** Returns the current row if it is on the screen, or else the first row that is. */
function rowInView() {
  const barHeight = byId("bar").offsetHeight;
  const isBelowBar = (row) => row.getBoundingClientRect().bottom > barHeight + 8;
  const rows = shownRows();
  const isOnScreen = rows.includes(current) && isBelowBar(current) && current.getBoundingClientRect().top < innerHeight;
  return isOnScreen ? current : rows.find(isBelowBar);
}

/** Returns the next or previous row. If the reader has scrolled away, that is the row in view. */
function neighbour(direction, { wrap = false } = {}) {
  const rows = shownRows();
  if (rowInView() !== current) return rowInView();
  const position = rows.indexOf(current) + direction;
  return wrap ? rows.at(position % rows.length) : (rows[position] ?? current);
}

/** Unfolds each part that `wanted` accepts, and the parts that were made by unfolding it. */
function unfoldIn(element, wanted = () => true) {
  for (const details of element.querySelectorAll("details")) {
    const wasOpen = details.open;
    details.unfold();
    unfoldIn(details.lastChild, wanted);
    details.open = wasOpen || wanted(details.lastChild);
  }
}

function toggle(row) {
  if (row.querySelector("details:not([open])")) unfoldIn(row);
  else for (const details of row.querySelectorAll("details")) details.open = false;
}
