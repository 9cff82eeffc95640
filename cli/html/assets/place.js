// Keeps the reader's place. The address says what is shown, so links, Back and reload all work.
// For example, "#t2e15&only=failed" shows event 15 of task 2, beside that task's failed rows.

const OPTIONS = ["view", "only", "file", "find", "row", "from", "to", "show"];
let place = null;

function parsePlace(fragment) {
  const [head, ...options] = fragment.replace(/^#/, "").split("&");
  const [isKnown, task, event] = /^(?:all|(?:t(\d+))?(?:e(\d+))?)$/.exec(head) ?? [];
  return {
    ...Object.fromEntries([...new URLSearchParams(options.join("&"))].filter(([name]) => OPTIONS.includes(name))),
    task: Number(task ?? 0),
    event: event && Number(event),
    unknown: isKnown === undefined && head,
  };
}

function linkTo({ task, event, ...rest }) {
  const options = new URLSearchParams(OPTIONS.filter((name) => rest[name]).map((name) => [name, rest[name]]));
  // An empty fragment would make the browser scroll to the top.
  const head = (task ? `t${task}` : "") + (event ? `e${event}` : "") || "all";
  return `#${[head, options.toString()].filter(Boolean).join("&")}`;
}

/** Changes what is shown. With `replace`, Back skips the place that the reader leaves. */
function go(changes, { replace = false } = {}) {
  const link = linkTo({ ...place, row: null, ...changes });
  history[replace || link === location.hash ? "replaceState" : "pushState"](null, "", link);
  show(parsePlace(link));
}

// What the address does not hold lasts as long as the tab. A browser may forbid that storage.
const STORAGE_KEY = `refold-${lead.id}`;
const remembered = { theme: null, positions: {}, folds: {} };
try {
  Object.assign(remembered, JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
} catch {}

function storeForReload() {
  rememberPosition();
  for (const { row } of logs.filter(Boolean).flatMap((log) => log.items)) {
    if (row) remembered.folds[row.key] = [...row.querySelectorAll("details")].map(({ open }) => Number(open));
  }
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(remembered));
  } catch {}
}

function restoreFolds(row) {
  const folds = row.getElementsByTagName("details"); // It grows as they are unfolded.
  remembered.folds[row.key]?.forEach((open, index) => {
    if (open) folds[index]?.unfold();
    else if (folds[index]) folds[index].open = false;
  });
}

/** Names a list of rows. Each list has its own scroll position. */
const listKey = ({ task, view, only, file, find }) => linkTo({ task, view, only, file, find });

/** Notes the position by a row, because the page's height changes with its width. */
function rememberPosition() {
  const anchor = scrollY > 0 && place.view !== "files" && rowInView();
  remembered.positions[listKey(place)] = {
    scrollY,
    anchor: anchor?.key,
    offset: anchor && anchor.getBoundingClientRect().top,
    current: current?.key,
    event: place.event,
  };
}

function restorePosition() {
  const position = remembered.positions[listKey(place)];
  const [anchor, chosen] = [position?.anchor, position?.current].map((key) => shownRows().find((row) => row.key === key));
  makeCurrent(chosen);
  if (anchor) {
    layOutAround(anchor);
    scrollBy(0, anchor.getBoundingClientRect().top - position.offset);
  } else {
    scrollTo(0, position?.scrollY ?? 0);
  }
  return position;
}
