// Draws the panel with the state, the request and the logged event at any seq.

let tab = "State";

const positionOf = (seq) => session.events.indexOf(eventAt(seq));
const stateAt = (seq) => session.states[positionOf(seq)];

function changedPaths(state) {
  const paths = new Set();
  for (let seq = state.applied; seq; seq = session.applied_before[seq]) {
    // A revert's changes are in its plan, which is the event before.
    const { changes = [], backup } = eventAt(seq).move ? session.events[positionOf(seq) - 1] : eventAt(seq);
    for (const path of [...changes.map((change) => change.path), ...Object.keys(backup?.paths ?? {})]) paths.add(path);
  }
  return [...paths].sort();
}

/** Shows the state after an event. For the start of a call, that is after the whole call. */
function statePane(event) {
  const seq = session.itemsBySeq.get(event.seq)?.finished ?? event.seq;
  const state = stateAt(seq);
  const { usage } = state.spent;
  const [paths, plan] = [changedPaths(state), session.plans[state.plan]];
  const filesLink = (options, text) => el("a", { href: linkTo({ task: session.number, view: "files", ...options }) }, text);
  return facts([
    ["After", seq !== event.seq && `the call, which ended at #${seq}`],
    ["Time", new Date(eventAt(seq).ts ?? 0).toLocaleString()],
    ["Turn", `${state.turn || "none yet"}, ${state.activity}`],
    ["Model", session.models[state.model]],
    ["Context", [
      `about ${whole(state.tokens)} of ${whole(state.window)} tokens, in ${counted(state.items, "item")}`,
      el("meter", { max: state.window, value: state.tokens, ariaLabel: "Share of the window" }),
    ]],
    ["Used", `${counted(state.spent.steps, "step")}, ${whole(usage.input)} tokens in ` +
      `(${percent(usage.cache_read, usage.input)} cached), ${whole(usage.output)} out`],
    ["Cost", spending(state.spent)],
    ["Plan", plan.length > 0 && planList(plan)],
    ["Changed", paths.length ? pre(paths.join("\n"), "pre.paths") : "no file"],
    ["Files", session.history.files.length > 0 && el("p.links",
      filesLink({ to: seq, show: "whole" }, "As they stood here"),
      filesLink({ to: seq }, "Changes up to here"),
      filesLink({ from: seq }, "Changes since"))],
  ]);
}

const PANES = {
  State: statePane,
  Request: requestPane,
  Event: (event) => pre(JSON.stringify(event, null, 2), "pre.logged"),
};

const eventBeside = (direction) => session.events[positionOf(place.event) + direction];

function stepInspector(direction) {
  if (place.event && eventBeside(direction)) go({ event: eventBeside(direction).seq }, { replace: true });
}

function closeInspector() {
  go({ event: null });
  current?.focus({ preventScroll: true });
}

function drawInspector() {
  const [inspector, event] = [byId("inspector"), eventAt(place.event)];
  const focused = inspector.contains(document.activeElement) && document.activeElement.title;
  inspector.hidden = !event;
  if (!event) return fill("inspector");
  const buttons = {};
  const button = (name, text, properties) =>
    (buttons[name] = el("button", { ariaLabel: name, title: name, ...properties }, text));
  const step = (name, text, direction) =>
    button(name, text, { disabled: !eventBeside(direction), onclick: () => stepInspector(direction) });
  fill("inspector",
    el("header",
      el("h2", `#${event.seq} `, el("code", event.type)),
      step("Previous event", "←", -1),
      step("Next event", "→", 1),
      button("Close", "×", { onclick: closeInspector })),
    el("div.tabs", Object.keys(PANES).map((name) =>
      button(name, name, { ariaPressed: name === tab, onclick: () => ((tab = name), drawInspector()) }))),
    el("div.pane", { tabIndex: 0 }, PANES[tab](event)));
  (buttons[focused]?.disabled === false ? buttons[focused] : inspector).focus();
}
