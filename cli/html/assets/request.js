// Rebuilds a request in the same way as events/log/request_splices.py, and draws it.

function quoted([seq, field, start = 0, stop = null, raw = false, image = false]) {
  const event = eventAt(seq);
  const text =
    field === "printed"
      ? session.pieces[seq].map((piece) => eventAt(piece).text ?? "").join("") + (event.output ?? "")
      : field.split(".").reduce((value, name) => value[name], event);
  if (image) return session.images[text].toString();
  // A range counts code points, but JavaScript strings count UTF-16 units.
  const hasHalves = /[\ud800-\udfff]/.test(text);
  const part = hasHalves
    ? [...text].slice(start, stop ?? undefined).join("")
    : text.slice(start, stop ?? undefined);
  return raw ? part : JSON.stringify(part).slice(1, -1);
}

/** Returns a request's body, or null if some text that it refers to is missing. */
function rebuild(request) {
  const lineage = [request];
  for (let last = request; last.base && last.base < last.seq; lineage.push(last)) {
    last = eventAt(last.base);
    if (last?.type !== "model_requested") return null;
  }
  try {
    const parts = lineage.reverse().flatMap((logged) => logged.parts ?? []);
    return parts.map((part) => (typeof part === "string" ? part : quoted(part))).join("") + request.tail;
  } catch {
    return null;
  }
}

async function sha256(text) {
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text));
  return [...new Uint8Array(digest)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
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

/** Says which step a request belongs to. Between steps, the pane shows the latest request. */
function requestTitle(request) {
  const isAnswer = ({ seq, type }) => seq > request.seq && /^model_(replied|failed|requested)$/.test(type);
  const answer = session.events.find(isAnswer);
  const step = session.steps.findIndex(({ seq }) => seq === answer?.seq) + 1;
  const owner = step ? ` of step ${whole(step)}` : ", which got no reply";
  return `Request #${request.seq}${owner}: ${counted(request.size, "byte")}`;
}

function requestPane(event) {
  const request = event.type === "model_requested" ? event : eventAt(stateAt(event.seq).request);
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
    el("div.spread", el("span", requestTitle(request)), el("button", { onclick: save }, "Save")),
    event.type === "user_message" && el("p.notice", "This is the last request before this prompt."),
    verdict,
    outline,
    fold("details.line", el("span.label", "Raw body"), () => pre(body)),
  ];
}
