// Looks up events, and rebuilds requests in the same way as events/log/request_splices.py.

const lead = JSON.parse(byId("session").textContent);

/** The page shows one log at a time: "#t2" is the second task's, and "#t2e15" an event in that. */
function linked() {
  const [, number, seq] = /^#?(?:t(\d+))?(?:e(\d+))?/.exec(location.hash);
  const task = lead.tasks[number - 1];
  return { task: task?.work ? task : null, seq };
}

const linkTo = (task) => (task ? `#t${lead.tasks.indexOf(task) + 1}` : "#");
const shownTask = linked().task;
const here = linkTo(shownTask);
const session = shownTask?.work ?? lead;
const events = new Map(session.events.map((event) => [event.seq, event]));

/** Returns the index of the last item in `list` that is not after `seq`. */
const positionAt = (list, seq) => Math.max(0, list.findLastIndex((entry) => entry.seq <= seq));

function quoted([seq, field, start = 0, stop = null, raw = false, image = false]) {
  const event = events.get(seq);
  const text =
    field === "printed"
      ? session.pieces[seq].map((piece) => events.get(piece).text ?? "").join("") + (event.output ?? "")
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
    last = events.get(last.base);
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
