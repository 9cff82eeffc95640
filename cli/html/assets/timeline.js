// Draws the timeline: one row for each item, in the order of the log.

const OPEN_DIFF_LINES = 40;
let openLinesLeft = 3000; // Past this many lines on the page, diffs start folded.
const rows = new Map();

const chip = (text, tone) => el(`span.chip.${tone}`, text);
const prose = (nodes) => el("div.prose", nodes.map(markup));

function markup(node) {
  if (typeof node === "string") return node;
  const [tag, properties, ...children] = node;
  return el(tag, properties, children.map(markup));
}

const tally = ({ added, removed }) =>
  el("span.tally", added > 0 && el("ins", `+${whole(added)}`), removed > 0 && el("del", `−${whole(removed)}`));

function diffLines(diff) {
  let before = 0;
  let after = 0;
  const line = (kind, old, now, text) =>
    el(`div.${kind}`, el("i", old), el("i", now), el("code", text));
  return diff.split("\n").map((text) => {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (text[0] === "+") return line("added", "", after++, text);
    if (text[0] === "-") return line("removed", before++, "", text);
    return text[0] === " " ? line("kept", before++, after++, text) : line("hunk", "", "", text);
  });
}

function fileRow(file, mayOpen) {
  const summary = [
    el("span.action", file.action),
    el("code.path", file.path),
    file.by === "uncertain" && chip("the agent or the user", "warn"),
    file.note && el("span.aside", file.note),
    tally(file),
  ];
  if (!file.diff) return el("div.file.bare", summary);
  const length = file.diff.split("\n").length;
  const open = mayOpen && length <= OPEN_DIFF_LINES && (openLinesLeft -= length) > 0;
  return fold("details.file", summary, () => el("div.diff", { tabIndex: 0 }, diffLines(file.diff)), open);
}

function fileList(files, mayOpen = false) {
  const list = () => files.map((file) => fileRow(file, mayOpen && files.length <= 3));
  const count = el("span.action", counted(files.length, "file"));
  return files.length > 8 ? fold("details.file", count, list) : list();
}

function outputOf(call) {
  const pieces = call.pieces.map((seq) => events.get(seq)).map(({ text = "", stored }) =>
    stored ? `${text}\n[${whole(stored.size)} characters are left out]\n` : text);
  return pieces.join("") + (events.get(call.finished)?.output ?? "");
}

const planList = (steps) =>
  el("ul.plan", steps.map(({ step, status }) =>
    el(`li.${status}`, { title: status.replace("_", " ") }, step)));

function inputOf({ command, asked }) {
  return command ?? (asked ? events.get(asked[0]).parts[asked[1]].arguments : "");
}

function callRow(call) {
  // A folded command must not look as if its first line were all of it.
  const headline = call.command ? call.command.trim().slice(0, 400).replaceAll("\n", " ↵ ") : call.tool;
  const note = events.get(call.finished)?.note;
  const summary = [
    el(call.command ? "code.command" : "code.tool", headline),
    call.network && chip("network", "warn"),
    call.duration_ms >= 100 && el("span.aside", lasted(call.duration_ms)),
    chip(call.result, call.outcome === "ok" ? "good" : "bad"),
  ];
  const body = () => [
    inputOf(call) && pre(inputOf(call), "pre.input"),
    note && el("p.remark", note),
    outputOf(call) ? pre(outputOf(call), "pre.output") : el("p.remark", "No output."),
    call.confinement && el("p.remark", `Sandbox: ${call.confinement}`),
  ];
  return el(
    "div.card",
    fold("details.call", summary, body),
    call.remarks.map((remark) => el("p.remark", remark)),
    call.plan && planList(call.plan),
    fileList(call.files, !call.abandoned),
  );
}

function replyRow(reply) {
  const reasoning = reasoningOf(reply);
  return [
    reasoning &&
      fold(
        "details.reasoning",
        [el("span", "Reasoning"), el("span.preview", firstLine(reasoning))],
        () => el("div.typed", reasoning),
      ),
    reply.prose.length > 0 && prose(reply.prose),
    reply.stop !== "end" && chip(reply.stop === "length" ? "cut off" : reply.stop, "bad"),
  ];
}

const partsOf = (reply, type) =>
  events.get(reply.seq).parts.filter((part) => part.type === type).map((part) => part.text).join("");
const reasoningOf = (reply) => partsOf(reply, "reasoning");

function noteRow({ label, text }) {
  const summary = [el("span.label", label), el("span.preview", firstLine(text))];
  const fits = text.length < 160 && !text.includes("\n");
  return fits
    ? el("div.line", el("span.label", label), el("span", text))
    : fold("details.line", summary, () => el("div.typed", text));
}

function taskRow(item) {
  const { task, outcome, report, session: named } = events.get(item.seq);
  const own = lead.tasks.find((each) => each.named === named);
  const summary = [
    el("span.label", `Task ${task}`, own && `, ${own.role}`),
    el("span.preview", firstLine(report)),
    chip(outcome, item.outcome_tone),
  ];
  return el("div.card",
    fold("details.call", summary, () => pre(report, "pre.output")),
    own?.work && el("p.remark", el("a", { href: linkTo(own) }, "Open the subagent's work")));
}

const promptText = (prompt) => events.get(prompt.seq).text;

// How each kind of item is drawn, and what a search looks through, folded or not.
const KINDS = {
  prompt: {
    draw: (item) => el("div.card", el("h2.label", item.label), el("div.typed", promptText(item))),
    texts: (item) => [promptText(item)],
  },
  reply: { draw: replyRow, texts: (item) => [reasoningOf(item), partsOf(item, "text")] },
  call: {
    draw: callRow,
    texts: (item) => [
      item.tool, inputOf(item), item.result, outputOf(item),
      events.get(item.finished)?.note, ...item.remarks,
    ],
  },
  changes: {
    draw: (item) => [noteRow(item), item.files.length > 0 && el("div.card", fileList(item.files))],
    texts: (item) => [item.label, item.text],
  },
  task: {
    draw: taskRow,
    texts: ({ seq }) => ["task", "outcome", "report"].map((name) => events.get(seq)[name]),
  },
  note: { draw: noteRow, texts: (item) => [item.label, item.text] },
};

function drawTimeline() {
  const timeline = byId("timeline");
  timeline.classList.toggle("long", session.items.length > 200);
  let branch = null;
  for (const item of session.items) {
    const link = el("a.seq", { href: `${here}e${item.seq}`, title: "State and request here" }, `#${item.seq}`);
    const row = el(`article.${item.kind}`, { tabIndex: -1, item }, el("div.content", KINDS[item.kind].draw(item)), link);
    if (item.tone) row.classList.add(item.tone);
    rows.set(item, row);
    if (item.abandoned && !branch) {
      timeline.append((branch = el("section.branch", el("h2.label", "Abandoned branch"))));
    } else if (!item.abandoned) {
      branch = null;
    }
    (branch ?? timeline).append(row);
  }
}

let current = null;

function makeCurrent(row) {
  current?.classList.remove("current");
  current = row;
  row.classList.add("current");
}

function select(row, { focus = true, block = "start" } = {}) {
  if (!row) return;
  if (row.hidden) search("");
  makeCurrent(row);
  row.scrollIntoView({ block });
  if (focus) row.focus({ preventScroll: true });
}

const rowAt = (seq) => rows.get(session.items[positionAt(session.items, seq)]);

function neighbour(direction) {
  const shown = [...rows.values()].filter((row) => !row.hidden);
  const position = shown.indexOf(current);
  return shown[position < 0 ? 0 : (position + direction + shown.length) % shown.length];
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
