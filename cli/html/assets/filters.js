// Leaves only the rows that match the filters and the search, from subagents too.

const FILTERS = {
  command: "Commands",
  failed: "Failed",
  network: "Network",
  approval: "Approvals",
  yours: "Your edits",
};
const MARKED_ROWS = 100;
const UNFOLDED_ROWS = 10;
const MARKS_IN_A_TEXT = 200;
let pattern = null;

const chosenTags = () => place.only?.split(",") ?? [];
const isFiltered = () => Boolean(place.only || place.file || place.find?.trim());

function drawFilters() {
  const flip = (tag) => {
    const tags = chosenTags();
    go({ only: (tags.includes(tag) ? tags.filter((other) => other !== tag) : [...tags, tag]).join(",") });
  };
  const paths = new Set(logsShown().flatMap((log) => log.history.files.map(([path]) => path)));
  fill("tags", Object.entries(FILTERS).map(([tag, label]) => {
    const count = countTagged(tag);
    return count > 0 && el("button", { value: tag, onclick: () => flip(tag) }, `${label} `, el("small", whole(count)));
  }));
  fill("file", el("option", { value: "" }, "All files"), [...paths].sort().map((path) => el("option", { value: path }, path)));
  byId("file").hidden = !paths.size;
}

function updateFilters() {
  for (const button of byId("tags").children) button.ariaPressed = chosenTags().includes(button.value);
  for (const button of byId("views").children) button.ariaPressed = button.value === (place.view ?? "");
  byId("file").value = place.file ?? "";
  if (byId("search").value !== (place.find ?? "")) byId("search").value = place.find ?? "";
  byId("clear").hidden = !isFiltered();
  byId("found").textContent = "";
}

/** Returns whether a row passes. The search reads what the row shows, folded or not. */
function matches(item) {
  if (!chosenTags().every((tag) => item.tags.includes(tag))) return false;
  if (place.file && !item.files.some((file) => file.path === place.file)) return false;
  if (!pattern) return true;
  item.searched ??= [
    fullText(item.row.querySelector(".content")),
    ...item.tags.map((tag) => FILTERS[tag]),
    item.abandoned ? "Abandoned branch" : "",
  ].join("\n");
  return item.searched.search(pattern) >= 0;
}

/** Hides the rows of a log that do not match. A run of rows from one turn names it once. */
function filterRows(log) {
  const timeline = timelineOf(log);
  let previous = null;
  for (const item of log.items) {
    item.row.hidden = !matches(item);
    if (item.row.hidden) continue;
    item.row.classList.toggle("same-turn", item.prompt === previous?.prompt);
    previous = item;
  }
  for (const branch of timeline.querySelectorAll(".branch")) {
    branch.hidden = !branch.querySelector("article:not([hidden])");
  }
  if (!previous) return null;
  if (log === session) return timeline;
  const { turn } = entryAt(lead.items, log.task.seq);
  const link = el("a", { href: linkTo({ task: log.number }) }, taskName(log.task));
  return el("section.subagent", el("h2.label", link, turn && `, in turn ${turn}`), timeline);
}

function drawTimeline() {
  const query = place.find?.trim();
  pattern = query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null;
  const parts = (isFiltered() ? logsShown() : [session]).map(filterRows).filter(Boolean);
  // Attaching a long timeline again would lay it out anew, and reset the boxes that were scrolled.
  const isAttached = parts.length === 1 && byId("timeline").lastChild === parts[0];
  if (!isAttached) fill("timeline", parts.length ? parts : isFiltered() && el("p.remark", "No row matches."));
  if (isFiltered()) byId("found").textContent = `${whole(shownRows().length)} found`;
  CSS.highlights?.clear();
  if (pattern) shownRows().slice(0, MARKED_ROWS).forEach((row, index) => mark(row, index < UNFOLDED_ROWS));
}

/** Highlights the matches in a row. With `reveal`, it also unfolds and scrolls to them. */
function mark(row, reveal) {
  const content = row.querySelector(".content");
  if (reveal) unfoldIn(content, (body) => body.textContent.search(pattern) >= 0);
  const ranges = [];
  const walker = document.createTreeWalker(content, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    let room = MARKS_IN_A_TEXT;
    for (const { index, 0: text } of node.data.matchAll(pattern)) {
      ranges.push(new StaticRange({ startContainer: node, endContainer: node, startOffset: index, endOffset: index + text.length }));
      if (!--room) break;
    }
  }
  if (reveal) scrollToFirstOf(ranges);
  if (!CSS.highlights) return;
  const highlight = CSS.highlights.get("found") ?? new Highlight();
  for (const range of ranges) highlight.add(range);
  CSS.highlights.set("found", highlight);
}

/** Scrolls each box of long text to the first of these ranges in it. */
function scrollToFirstOf(ranges) {
  const scrolled = new Set([null]);
  for (const { startContainer, startOffset, endOffset } of ranges) {
    const box = startContainer.parentElement.closest("pre, .diff, .prompt .typed");
    if (scrolled.has(box)) continue;
    scrolled.add(box);
    const range = new Range();
    range.setStart(startContainer, startOffset);
    range.setEnd(startContainer, endOffset);
    box.scrollTop += range.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
  }
}

function nextMatch(direction) {
  const row = pattern && neighbour(direction, { wrap: true });
  if (!row) return;
  mark(row, true);
  select(row, { focus: false });
}
