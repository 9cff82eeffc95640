// Search leaves only the matching items on the timeline, and looks inside folded parts too.

const MARKED_ROWS = 100;
const MARKS_IN_A_TEXT = 200;
let pattern = null;

function matches(item) {
  item.searched ??= [
    ...KINDS[item.kind].texts(item),
    ...(item.files ?? []).flatMap((file) => [file.path, file.diff]),
  ].join("\n");
  return item.searched.search(pattern) >= 0;
}

function search(query) {
  byId("search").value = query;
  pattern = query.trim() ? new RegExp(query.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null;
  const found = [];
  for (const [item, row] of rows) {
    row.hidden = pattern !== null && !matches(item);
    if (!row.hidden) found.push(row);
  }
  for (const branch of document.querySelectorAll(".branch")) {
    branch.hidden = !branch.querySelector("article:not([hidden])");
  }
  document.body.classList.toggle("searching", pattern !== null);
  byId("found").textContent = pattern ? `${whole(found.length)} found` : "";
  CSS.highlights?.clear();
  if (pattern) {
    found.slice(0, MARKED_ROWS).forEach((row, index) => mark(row, index < 10));
    scrollTo(0, 0);
  }
}

function mark(row, unfold) {
  if (unfold) unfoldIn(row, (body) => body.textContent.search(pattern) >= 0);
  if (!CSS.highlights) return;
  const highlight = CSS.highlights.get("found") ?? new Highlight();
  const walker = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    let room = MARKS_IN_A_TEXT;
    for (const { index, 0: text } of node.data.matchAll(pattern)) {
      const ends = { startOffset: index, endOffset: index + text.length };
      highlight.add(new StaticRange({ startContainer: node, endContainer: node, ...ends }));
      if (!--room) break;
    }
  }
  CSS.highlights.set("found", highlight);
}

function nextMatch(direction) {
  const row = pattern && neighbour(direction);
  if (!row) return;
  mark(row, true);
  select(row, { focus: false });
}
