// Shows the state, the request and the logged event at any seq.

let inspected = null; // A position in `session.events`.
let tab = "State";

function statePane(position) {
  const state = session.states[position];
  const paths = new Set();
  for (let seq = state.applied; seq; seq = session.applied_before[seq]) {
    for (const { path } of events.get(seq).changes ?? []) paths.add(path);
  }
  const { usage } = state.spent;
  const plan = session.plans[state.plan];
  return facts([
    ["Time", new Date(session.events[position].ts ?? 0).toLocaleString()],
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
    ["Changed", paths.size ? pre([...paths].sort().join("\n"), "pre.paths") : "no file"],
  ]);
}

/** Formats a JSON value for reading, with each string unescaped on its own lines. */
function readable(value) {
  if (value === null || typeof value !== "object") return el("span.typed", String(value));
  if (Array.isArray(value)) return value.map((item) => el("div.entry", readable(item)));
  return el("dl.json", Object.entries(value).map(([name, inner]) => {
    const isShort = typeof inner !== "object" && String(inner).length < 60;
    return el(isShort ? "div.short" : "div", el("dt", name), el("dd", readable(inner)));
  }));
}

function firstText(value) {
  if (typeof value === "string") return value;
  const names = ["text", "content", "output", "arguments", "input", "description", "function", 0];
  return names.map((name) => value?.[name] && firstText(value[name])).find(Boolean) ?? "";
}

function bodyOutline(body) {
  const part = (name, value) =>
    fold("details.line", [el("span.label", name), el("span.preview", firstLine(firstText(value)))], () => readable(value));
  const entries = (list) => list.map((entry) => part(entry?.role ?? entry?.name ?? entry?.type ?? "item", entry));
  const fields = Object.entries(body);
  const isLong = ([, value]) => Array.isArray(value) || JSON.stringify(value).length > 80;
  return [
    facts(fields.filter((field) => !isLong(field)).map(([name, value]) => [name, el("code", JSON.stringify(value))])),
    fields.filter(isLong).map(([name, value]) =>
      Array.isArray(value)
        ? fold("details.line.list", [el("span.label", name), el("span.preview", counted(value.length, "item"))],
            () => entries(value), name !== "tools")
        : part(name, value)),
  ];
}

function requestPane(position) {
  const request = events.get(session.states[position].request);
  if (!request) return el("p.remark", "No request had been logged on this branch.");
  const body = rebuild(request);
  if (body === null) return el("p.notice", "This request cannot be rebuilt: text that it quotes is gone.");
  const verdict = el("p.verdict", { role: "status" });
  const judge = (text, tone) => verdict.append(chip(text, tone));
  if (request.redacted) judge("Redacted: text in it differs from what was sent", "warn");
  else if (!crypto.subtle) judge("Not checked: this browser hashes only in a file or over HTTPS", "warn");
  else sha256(body).then((hash) => hash === request.sha256
    ? judge("The exact bytes sent: the SHA-256 matches", "good")
    : judge("Not the bytes sent: the SHA-256 differs", "bad"));
  function save() {
    const href = URL.createObjectURL(new Blob([body], { type: "application/json" }));
    el("a", { href, download: `request-${request.seq}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  let outline = null;
  try {
    outline = bodyOutline(JSON.parse(body));
  } catch {
    // The raw body is still worth showing.
  }
  return [
    el("div.spread", el("span", `Request #${request.seq}, ${counted(request.size, "byte")}`), el("button", { onclick: save }, "Save")),
    verdict,
    outline,
    fold("details.line", el("span.label", "Raw body"), () => pre(body)),
  ];
}

const PANES = {
  State: statePane,
  Request: requestPane,
  Event: (position) => pre(JSON.stringify(session.events[position], null, 2), "pre.logged"),
};

function inspect(position, focused = null) {
  const event = session.events[position];
  if (!event) return;
  inspected = position;
  const buttons = {};
  const button = (name, text, properties) =>
    (buttons[name] = el("button", { ariaLabel: name, title: name, ...properties }, text));
  const step = (name, text, to) =>
    button(name, text, { disabled: !session.events[to], onclick: () => inspect(to, name) });
  const inspector = byId("inspector");
  inspector.replaceChildren(
    el("header",
      el("h2", `#${event.seq} `, el("code", event.type)),
      step("Previous event", "←", position - 1),
      step("Next event", "→", position + 1),
      button("Close", "×", { onclick: closeInspector })),
    el("div.tabs", Object.keys(PANES).map((name) =>
      button(name, name, { ariaPressed: name === tab, onclick: () => ((tab = name), inspect(position, name)) }))),
    el("div.pane", { tabIndex: 0 }, PANES[tab](position)),
  );
  inspector.hidden = false;
  history.replaceState(null, "", `${here}e${event.seq}`);
  const row = rowAt(event.seq);
  if (row && !row.hidden) select(row, { focus: false, block: "nearest" });
  (buttons[focused]?.disabled === false ? buttons[focused] : inspector).focus();
}

function closeInspector() {
  byId("inspector").hidden = true;
  inspected = null;
  history.replaceState(null, "", here);
  current?.focus({ preventScroll: true });
}
