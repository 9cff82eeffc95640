// Compares versions of a file, and draws lines. A line is {kind, old, now, text, owner}.

const CONTEXT_LINES = 3;
const EDITS_MAX = 2000; // The search costs the square of this. Past it, all lines count as changed.
const NO_NEWLINE = "\\ No newline at end of file";

/** Returns the positions of the texts that two lists share, by Myers's algorithm. */
function sharedPositions(old, now) {
  // Most changed lines occur on one side only, and the search need not see them.
  const [left, right] = [[old, new Set(now)], [now, new Set(old)]].map(([texts, other]) =>
    [...texts.keys()].filter((at) => other.has(texts[at])));
  // `rounds[edits][index]` is how far along `left` diagonal `2 * index - edits` gets.
  const rounds = [];
  const startOf = (edits, index) => {
    const [inserted, deleted] = [rounds[edits - 1]?.[index] ?? -1, (rounds[edits - 1]?.[index - 1] ?? -1) + 1];
    return inserted >= deleted ? [inserted, index] : [deleted, index - 1];
  };
  for (let edits = 0; edits <= EDITS_MAX; edits++) {
    rounds.push(new Int32Array(edits + 1));
    for (let index = 0; index <= edits; index++) {
      let [x] = startOf(edits, index);
      let y = x - (2 * index - edits);
      while (x < left.length && y < right.length && old[left[x]] === now[right[y]]) x++, y++;
      rounds[edits][index] = x;
      if (x < left.length || y < right.length) continue;
      const pairs = [];
      for (; edits >= 0; edits--) {
        const [start, previous] = startOf(edits, index);
        for (x = rounds[edits][index] - 1; x >= start; x--) pairs.push([left[x], right[x - (2 * index - edits)]]);
        index = previous;
      }
      return pairs.reverse();
    }
  }
  return [];
}

/** Lists the lines of two versions, each as kept, removed or added. */
function compare(old, now) {
  const lines = [];
  let [x, y] = [0, 0];
  const shared = sharedPositions(old.map(({ text }) => text), now.map(({ text }) => text));
  for (const [nextX, nextY] of [...shared, [old.length, now.length]]) {
    while (x < nextX) lines.push({ kind: "removed", text: old[x].text, old: ++x });
    while (y < nextY) lines.push({ ...now[y], kind: "added", now: ++y });
    if (y < now.length) lines.push({ ...now[y], kind: "kept", old: ++x, now: ++y });
  }
  return lines;
}

/** Replaces each long run of kept lines with one line that counts them. */
function withoutFarLines(lines) {
  const isNear = (at) =>
    lines.slice(Math.max(0, at - CONTEXT_LINES), at + CONTEXT_LINES + 1).some(({ kind }) => kind !== "kept");
  const shown = [];
  lines.forEach((line, at) => {
    if (isNear(at)) return shown.push(line);
    if (shown.at(-1)?.kind !== "hunk") shown.push({ kind: "hunk", count: 0 });
    shown.at(-1).text = counted(++shown.at(-1).count, "unchanged line");
  });
  return shown;
}

/** Turns the lines of a file into lines of a patch: each loses its ending, and may get a sign. */
function asPatch(lines, signs) {
  return lines.flatMap((line) => {
    if (line.kind === "hunk") return line;
    const shown = { ...line, text: (signs?.[line.kind] ?? "") + line.text.replace(/\n$/, "") };
    return line.text.endsWith("\n") ? shown : [shown, { kind: "hunk", text: NO_NEWLINE }];
  });
}

function parseHunks(hunks) {
  let [old, now] = [0, 0];
  return hunks.split("\n").map((text) => {
    const header = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    if (header) [old, now] = [Number(header[1]), Number(header[2])];
    if (text[0] === "+") return { kind: "added", now: now++, text };
    if (text[0] === "-") return { kind: "removed", old: old++, text };
    return text[0] === " " ? { kind: "kept", old: old++, now: now++, text } : { kind: "hunk", text };
  });
}

/** Draws lines. `margin` can add a first column. Numbers are not text, so a search skips them. */
function drawLines(lines, margin = () => null) {
  // Carriage returns are worth showing only if some lines lack them.
  const isAllCrlf = lines.every(({ kind, text }, at) =>
    kind === "hunk" || text.endsWith("\r") || lines[at + 1]?.text === NO_NEWLINE);
  const number = (value) => {
    const cell = el("i");
    if (value) cell.dataset.number = value;
    return cell;
  };
  return el("div.diff", { tabIndex: 0 }, lines.map((line, at) =>
    el(`div.${line.kind}`, { line }, margin(line, lines[at - 1]), number(line.old), number(line.now),
      el("code", isAllCrlf ? line.text.replace(/\r$/, "") : line.text))));
}

const tally = ({ added, removed }) =>
  el("span.tally", added > 0 && el("ins", `+${whole(added)}`), removed > 0 && el("del", `−${whole(removed)}`));
