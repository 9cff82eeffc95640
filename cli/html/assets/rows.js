// Draws one row of the timeline, of the session or of a subagent.

const OPEN_DIFF_LINES = 40;
let openLinesLeft = 3000; // Past this many lines on the page, diffs start folded.

const prose = (nodes) => el("div.prose", nodes.map(markup));

function markup(node) {
  if (typeof node === "string") return node;
  const [tag, properties, ...children] = node;
  return el(tag, properties, children.map(markup));
}

function fileRow(file, mayOpen) {
  const summary = [
    el("span.action", file.action),
    el("code.path", file.path),
    file.by === "uncertain" && chip("the agent or you", "warn"),
    file.by === "shared" && chip("the agent and you", "yours"),
    file.note && el("span.aside", file.note),
    tally(file),
  ];
  if (!file.diff) return el("div.file.bare", summary);
  const length = file.diff.split("\n").length;
  const open = mayOpen && length <= OPEN_DIFF_LINES && (openLinesLeft -= length) > 0;
  return fold("details.file", summary, () => drawLines(parseHunks(file.diff)), open);
}

function fileList(files, mayOpen = false) {
  const list = () => files.map((file) => fileRow(file, mayOpen && files.length <= 3));
  const count = el("span.action", counted(files.length, "file"));
  return files.length > 8 ? fold("details.file", count, list) : list();
}

function outputOf(call) {
  const pieces = call.pieces.map((seq) => eventAt(seq, call.log)).map(({ text = "", stored }) =>
    stored ? `${text}\n[${whole(stored.size)} characters are left out]\n` : text);
  return pieces.join("") + (eventAt(call.finished, call.log)?.output ?? "");
}

const planList = (steps) =>
  el("ul.plan", steps.map(({ step, status }) =>
    el(`li.${status}`, { title: status.replace("_", " ") }, step)));

/** Shows an event's images. A redacted page has only their names. */
function pictures(event, log) {
  const picture = ({ blob, media_type, name }) =>
    Object.hasOwn(log.images, blob)
      ? el("img", { src: `data:${media_type};base64,${log.images[blob]}`, alt: plain(name), title: plain(name) })
      : chip(`${name}: the image is left out`, "plain");
  return event?.images?.length > 0 && el("div.pictures", event.images.map(picture));
}

/** Shows a call's input. For a repaired call, that is both what was sent and what ran. */
function inputOf({ command, about, asked, repair, log }) {
  const sent = asked && eventAt(asked[0], log).parts[asked[1]];
  const understood = eventAt(repair, log);
  const input = command ?? about ?? (understood ?? sent)?.arguments;
  return [
    understood && sent && [
      el("p.remark", `The model called ${sent.name} with:`),
      pre(sent.arguments, "pre.input"),
      el("p.remark", `refold ran it as ${understood.tool}:`),
    ],
    input && pre(input, "pre.input"),
  ];
}

function callRow(call) {
  // A folded command must not look as if its first line were all of it.
  const headline = call.command
    ? call.command.trim().slice(0, 400).replaceAll("\n", " ↵ ")
    : [call.tool, call.about].filter(Boolean).join(": ");
  const finished = eventAt(call.finished, call.log);
  const has = (tag) => call.tags.includes(tag);
  const summary = [
    el(call.command ? "code.command" : "code.tool", headline),
    call.tool === "user" && chip("you", "yours"),
    call.reverted && chip("reverted", "plain"),
    call.repair && chip("repaired", "plain"),
    has("network") && chip(has("blocked") ? "network blocked" : "network", "warn"),
    call.duration_ms >= 100 && el("span.aside", lasted(call.duration_ms)),
    chip(call.result, has("failed") ? "bad" : call.outcome === "ok" ? "good" : "warn"),
  ];
  const body = () => [
    inputOf(call),
    finished?.note && el("p.remark", finished.note),
    outputOf(call) ? pre(outputOf(call), "pre.output") : el("p.remark", "No output."),
    call.programs && el("p.remark.programs", call.programs),
    call.confinement && el("p.remark", `Sandbox: ${call.confinement}`),
  ];
  return el(
    "div.card",
    fold("details.call", summary, body),
    call.remarks.map((remark) => el("p.remark", remark)),
    pictures(finished, call.log),
    call.plan && planList(call.plan),
    fileList(call.files, !call.abandoned),
  );
}

function replyRow(reply) {
  const { parts, usage } = eventOf(reply);
  const reasoning = parts.filter((part) => part.type === "reasoning").map((part) => part.text).join("");
  return [
    el("div.step", reply.label, usage.input > 0 && `: ${short(usage.input)} tokens in, ${short(usage.output)} out`),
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

function noteRow({ label, text }) {
  const summary = [el("span.label", label), el("span.preview", firstLine(text))];
  const fits = text.length < 160 && !text.includes("\n");
  return fits
    ? el("div.line", el("span.label", label), el("span", text))
    : fold("details.line", summary, () => el("div.typed", text));
}

function taskRow(item) {
  const { task, outcome, report, session: named } = eventOf(item);
  const own = logOfSubagent(named);
  const failed = item.tags.includes("failed");
  const summary = [
    el("span.label", own ? taskName(own.task) : `Task ${task}`),
    el("span.preview", firstLine(report)),
    chip(outcome, failed ? "bad" : "good"),
  ];
  return el("div.card",
    fold("details.call", summary, () => pre(report, "pre.output"), failed),
    own && el("p.remark", el("a", { href: linkTo({ task: own.number }) }, "Open the subagent's work")));
}

const promptRow = (item) =>
  el("div.card", el("h2.label", item.label), el("div.typed", eventOf(item).text), pictures(eventOf(item), item.log));

const ROWS = {
  prompt: promptRow,
  reply: replyRow,
  call: callRow,
  changes: (item) => [noteRow(item), item.files.length > 0 && el("div.card", fileList(item.files))],
  task: taskRow,
  note: noteRow,
};

function toneOf({ tags, move }) {
  if (tags.includes("failed")) return "bad";
  if (tags.includes("yours")) return "yours";
  return move || tags.includes("network") ? "warn" : "plain";
}

function drawRow(item) {
  const { log, seq, turn, prompt } = item;
  const href = linkTo({ task: log.number, event: seq });
  // In its own log, the link keeps the filters.
  const onclick = (click) => log === session && (click.preventDefault(), go({ event: seq }));
  return el(`article.${item.kind}.${toneOf(item)}`, { tabIndex: -1, item, key: href },
    prompt && item.kind !== "prompt" &&
      el("a.turn.preview", { href: linkTo({ task: log.number, row: prompt }) },
        !log.task && `Turn ${turn}: `, firstLine(promptAt(prompt, log))),
    el("div.content", ROWS[item.kind](item)),
    el("a.seq", { href, onclick, title: "State and request here" }, `#${seq}`));
}
