// Draws the heading, and the outline of turns, tasks and files.

const CHECK_TONES = { passed: "good", failed: "bad", error: "warn", unchecked: "plain" };
const FILES_IN_OUTLINE = 200;

/** Draws the result of an eval's or a comparison's check. A failure shows its output at once. */
function checkBanner({ outcome, subject, reasons, output }) {
  const details = () => pre(output);
  return el(`div.check.${CHECK_TONES[outcome]}`,
    el("h2", el("b", outcome[0].toUpperCase() + outcome.slice(1)), subject && `: ${subject}`),
    reasons.map((reason) => el("p", reason)),
    output && fold("details", "The check's output", details, outcome !== "passed"));
}

function figures() {
  const { turns, spent, working_ms } = session.summary;
  const link = (options, text) => el("a", { href: linkTo({ task: session.number, ...options }) }, text);
  const filter = (tags, words) => countTagged(...tags) > 0 && link({ only: tags.join(",") }, words(countTagged(...tags)));
  const bracketed = (part) => part && [" (", part, ")"];
  const network = filter(["network"], (count) => counted(count, "network call"));
  return [
    counted(turns, "turn"),
    counted(spent.steps, "step"),
    [
      filter(["command"], (count) => counted(count, "command")) || "0 commands",
      bracketed(filter(["command", "failed"], (count) => `${whole(count)} failed`)),
    ],
    link({ view: "files" }, `${counted(netChanges().length, "file")} changed`),
    filter(["yours"], (count) => `${counted(count, "edit")} by you`),
    network && [network, countTagged("blocked") > 0 && bracketed(`${whole(countTagged("blocked"))} blocked`)],
    filter(["approval"], (count) => counted(count, "approval")),
    `${lasted(working_ms)} of work`,
  ];
}

function drawSummary() {
  const { title, project, models, began, notices, check } = session.summary;
  fill("summary",
    session.task &&
      el("p.about", el("span", el("a", { href: linkTo({}) }, `← ${lead.summary.title}`)),
        el("span", `${taskName(session.task)}: ${session.task.outcome}`)),
    check && checkBanner(check),
    el("h1", title),
    el("p.about", [project, models.join(", "), when(began)].map((text) => el("span", text))),
    el("ul.figures", figures().filter(Boolean).map((figure) => el("li", figure))),
    notices.map((notice) => el("p.notice", notice)));
  const output = byId("summary").querySelector("pre");
  if (output) requestAnimationFrame(() => (output.scrollTop = output.scrollHeight)); // A verdict comes last.
  fill("provenance", el("p", session.provenance));
}

function drawOutline() {
  const goTo = (seq) => ({ onclick: () => goToRow(seq) });
  const turns = session.items.filter((item) => item.kind === "prompt" || item.move).map((item) =>
    item.move
      ? el("li.move", el("button", goTo(item.seq), item.label, item.abandoned && ", undone"))
      : el(item.abandoned ? "li.abandoned" : "li",
          el("button", goTo(item.seq), el("small", item.label, item.abandoned && ", abandoned"),
            el("span", firstLine(promptAt(item.seq))))));
  const files = () => netChanges().slice(0, FILES_IN_OUTLINE).map((change) =>
    el("li", el("button", { title: plain(change.path), onclick: () => go({ file: change.path }) },
      el("code.path", change.path), tally(countsOf(change)))));
  const tasks = lead.tasks.map((task, index) =>
    el("li", el("button", { disabled: !task.work, onclick: () => (location.hash = linkTo({ task: index + 1 })) },
      el("small", `${taskName(task)}: ${task.outcome}`),
      el("span", task.work?.summary.title ?? "No log"))));
  const wide = matchMedia("(min-width: 900px)").matches;
  fill("outline",
    fold("details", el("h2.label", "Turns"), () => el("ol.turns", turns), wide),
    tasks.length > 0 && fold("details", el("h2.label", "Tasks"), () => el("ol.turns", tasks), wide),
    netChanges().length > 0 && fold("details", el("h2.label", "Changed files"), () => el("ul.files", files()), wide));
}
