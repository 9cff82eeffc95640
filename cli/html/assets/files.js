// Shows the changed files as they stood at any step, or their net changes over a range of steps.

const SIGNS = { kept: " ", added: "+", removed: "-" };
const OPEN_FILES = 5; // With more files than this, they start folded.
const FILES_AT_ONCE = 500;
const STEPS_NAMED = 12;
const openFiles = new Map(); // What the reader folded or unfolded, by path.

/** Returns a version's lines as {text, owner}. Each version copies lines from an earlier one. */
function linesOf(version) {
  const chain = [];
  for (let each = version; each; each = session.history.versions[each.base]) chain.push(each);
  return chain.reduceRight((base, { parts = [] }) =>
    parts.flatMap((part) => part.lines?.map((text) => ({ text, owner: part.owner })) ?? base.slice(...part)), []);
}

const versionAt = (steps, seq) => session.history.versions[steps.findLast(([since]) => since <= seq)[1]];

/** Describes the change from one version to another. Its lines are compared when first needed. */
function changeOf(path, before, after) {
  const isSame = (field) => before?.state && after?.state && before.state[field] === after.state[field];
  if (before === after || ["blob", "link", "mode"].every(isSame) && before.state.blob !== "") return null;
  const modes = [before, after].map((version) => version?.state?.mode?.toString(8));
  const hidden = after?.note ?? before?.note;
  let lines = null;
  return {
    path,
    action: before ? (after ? "changed" : "deleted") : "added",
    note: hidden ?? (modes.every(Boolean) && !isSame("mode") && `mode ${modes.join(" → ")}`),
    lines: () => (lines ??= hidden ? [] : compare(linesOf(before), linesOf(after))),
  };
}

function countsOf(change) {
  const count = (kind) => change.lines().filter((line) => line.kind === kind).length;
  return { added: count("added"), removed: count("removed") };
}

const changesBetween = (from, to) =>
  session.history.files
    .map(([path, steps]) => changeOf(path, versionAt(steps, from), versionAt(steps, to)))
    .filter(Boolean);

/** Returns what the agent alone changed on the current branch, as `refold diff` shows it. */
function netChanges() {
  const { net, versions } = session.history;
  return (session.netChanges ??= net?.flatMap(({ path, before, after, mixed }) => {
    const change = changeOf(path, versions[before], versions[after]);
    return change ? { ...change, note: change.note || (mixed && "builds on your edits") } : [];
  }) ?? changesBetween(0, Infinity));
}

const itemOf = (writer) => session.itemsBySeq.get(writer.row) ?? entryAt(session.items, writer.row);

/** Says whether the work came from another session, so that it has no turn in this one. */
const isMerged = (writer) => itemOf(writer).tool === "adopt";

function writerName(writer) {
  const agent = isMerged(writer) ? "a merged session" : `turn ${writer.turn ?? itemOf(writer).turn ?? 0}`;
  const names = { agent, user: "you", shared: `${agent} and you`, uncertain: `${agent} or you` };
  return names[writer.by] ?? itemOf(writer).label.toLowerCase();
}

const whatItRan = (writer) => firstLine(itemOf(writer).command ?? itemOf(writer).tool ?? "");
const rowLink = (seq, ...text) => el("a", { href: linkTo({ task: session.number, row: seq }) }, text);

/** Lists the points that a range can start or end at: each prompt, and each change to files. */
function points() {
  if (session.points) return session.points;
  const changed = new Set(session.history.files.flatMap(([, steps]) => steps.map(([seq]) => seq)));
  const abandoned = (item) => (item.abandoned ? " (abandoned)" : "");
  const prompts = session.items.filter((item) => item.seq === item.prompt).map((item) =>
    ({ seq: item.seq, label: `Turn ${item.turn} begins${abandoned(item)}: ${firstLine(promptAt(item.seq))}` }));
  const writes = session.writers.filter(({ seq }) => changed.has(seq)).map((writer) => {
    const name = `After #${writer.row}, ${writerName(writer)}${abandoned(itemOf(writer))}`;
    return { seq: writer.seq, label: [name, whatItRan(writer)].filter(Boolean).join(": ") };
  });
  const ordered = [...prompts, ...writes].sort((a, b) => a.seq - b.seq);
  return (session.points = [{ seq: 0, label: "The start" }, ...ordered, { seq: Infinity, label: "The end" }]);
}

/** Says who wrote a line, with the prompt and links to the timeline. */
function originCard(owner) {
  const writer = writerAt(owner);
  if (!writer) return el("aside.origin", "This line was there before the session changed the file.");
  const item = itemOf(writer);
  if (writer.by === "user") {
    return el("aside.origin", "You wrote this line, or a program outside the agent did. ", rowLink(item.seq, "Go to the edit"));
  }
  const prompt = writer.prompt ?? item.prompt;
  const subagent = logOfSubagent(writer.subagent);
  return el("aside.origin",
    el("h3.label", `Written by ${writerName(writer)}`, item.abandoned && ", abandoned", writer.model && `, with ${writer.model}`),
    prompt && el("div.typed", promptAt(prompt)),
    el("p.links",
      prompt && rowLink(prompt, "Go to the prompt"),
      rowLink(item.seq, `Go to the call: ${whatItRan(writer).slice(0, 60)}`),
      subagent && el("a", { href: linkTo({ task: subagent.number }) }, taskName(subagent.task))));
}

/** Draws lines with their authors in the margin. A click on a line shows where it came from. */
function drawAuthored(lines, isLabelled) {
  const margin = (line, previous) => {
    const writer = isLabelled(line) && writerAt(line.owner);
    if (!writer) return el("span");
    const continues = previous?.owner === line.owner && previous.kind === line.kind;
    const name = writerName(writer);
    return continues ? el(`span.writer.${writer.by}`) : el(`button.writer.${writer.by}`, { title: name }, name);
  };
  const element = drawLines(lines, margin);
  element.classList.add("authored");
  element.onclick = ({ target }) => {
    const clicked = target.closest(".diff > div");
    if (clicked?.line.owner === undefined || !getSelection().isCollapsed) return;
    const wasOpen = clicked.nextElementSibling?.matches(".origin");
    element.querySelector(".origin")?.remove();
    if (wasOpen) return;
    clicked.after(originCard(clicked.line.owner));
    clicked.nextElementSibling.scrollIntoView({ block: "nearest" });
  };
  return element;
}

function fileCard({ path, action, note }, extra, makeBody, open) {
  const summary = [action && el("span.action", action), el("code.path", path), note && el("span.aside", note), extra];
  if (!makeBody) return el("div.card", el("div.file.bare", summary));
  const details = fold("details.file", summary, makeBody, openFiles.get(path) ?? open);
  details.firstChild.onclick = () => openFiles.set(path, !details.open);
  return el("div.card", details);
}

/** Links to the steps that changed a file within a range. */
function stepsIn(path, { from, to, isNet }) {
  const [, steps] = session.history.files.find(([name]) => name === path);
  const inRange = steps.filter(([seq]) => seq > Math.min(from, to) && seq <= Math.max(from, to));
  const writers = inRange.map(([seq]) => writerAt(seq))
    .filter((writer) => writer && (!isNet || (writer.turn !== undefined && !itemOf(writer).abandoned)));
  return writers.length > 0 && el("p.remark.links", "Changed by ",
    writers.length > STEPS_NAMED && `${counted(writers.length - STEPS_NAMED, "earlier step")}, and `,
    writers.slice(-STEPS_NAMED).map((writer) => rowLink(writer.row, `#${writer.row} ${writerName(writer)}`)));
}

function changeCard(change, open, range) {
  const counts = countsOf(change);
  const body = () => [
    stepsIn(change.path, range),
    drawAuthored(asPatch(withoutFarLines(change.lines()), SIGNS), (line) => line.kind === "added"),
  ];
  return fileCard(change, tally(counts), counts.added + counts.removed > 0 && body, open);
}

function wholeCard({ path, version }, open) {
  const lines = () => linesOf(version).map((line, at) => ({ ...line, kind: "kept", now: at + 1 }));
  const note = version ? (version.note ?? (!version.parts && "empty")) : "not there at this point";
  return fileCard({ path, note }, null, !note && (() => drawAuthored(asPatch(lines()), () => true)), open);
}

function drawRangeControls() {
  const options = () => points().map(({ label }) => el("option", label.slice(0, 90)));
  const seqOf = (index) => (index === points().length - 1 ? null : String(points()[index].seq));
  for (const end of ["from", "to"]) {
    fill(end, options());
    // A range that starts at the end needs a number, because a missing `from` means the start.
    byId(end).onchange = ({ target }) =>
      go({ [end]: seqOf(target.selectedIndex) ?? (end === "from" && session.events.at(-1).seq) }, { replace: true });
  }
  const slider = Object.assign(byId("slider"), { max: points().length - 1 });
  slider.oninput = () => show({ ...place, to: seqOf(slider.valueAsNumber) });
  slider.onchange = () => go({}, { replace: true });
}

function drawFiles() {
  if (byId("range").log !== session) drawRangeControls();
  byId("range").log = session;
  const [from, to] = [Number(place.from ?? 0), Number(place.to ?? Infinity)];
  const isWhole = place.show === "whole";
  const canBeNet = !isWhole && from === 0 && to === Infinity && session.history.net !== null;
  const isNet = canBeNet && place.show !== "all";
  const [fromIndex, toIndex] = [from, to].map((seq) => points().indexOf(entryAt(points(), seq)));
  byId("from").selectedIndex = fromIndex;
  byId("slider").value = byId("to").selectedIndex = toIndex;
  byId("slider").ariaValueText = plain(points()[toIndex].label);
  byId("range").classList.toggle("whole", isWhole);
  for (const button of byId("modes").children) button.ariaPressed = (button.value === "whole") === isWhole;
  Object.assign(byId("net"), { checked: isNet }).parentElement.hidden = !canBeNet;

  const all = isWhole
    ? session.history.files.map(([path, steps]) => ({ path, version: versionAt(steps, to) }))
    : isNet ? netChanges() : changesBetween(from, to);
  const files = all.filter(({ path }) => !place.file || path === place.file);
  const open = files.length <= OPEN_FILES;
  const draw = (file) => (isWhole ? wholeCard(file, open) : changeCard(file, open, { from, to, isNet }));
  const about = isWhole
    ? "The files that changed in this session, as they stood at this point."
    : isNet ? "The agent's net changes on the current branch." : "All net changes in this range, with yours and those of any rollback.";
  fill("cards",
    el("p.remark", files.length ? `${about} Click a line to see who wrote it.` : "No file changed."),
    files.slice(0, FILES_AT_ONCE).map(draw),
    files.length > FILES_AT_ONCE &&
      el("p.remark", `There are ${counted(files.length - FILES_AT_ONCE, "more file")}. Choose one in the list at the top.`));
}
