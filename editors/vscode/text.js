// What is typed into refold's terminal. Nothing here needs VS Code.
"use strict";

const MAX_CHARS = 1_000_000;
const MAX_PROBLEMS = 200;
const SEVERITIES = ["error", "warning", "info", "hint"];
// Control characters other than tab and newline, and the marks that reverse text.
const ACTIVE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** A bracketed paste that the text cannot end, so that none of it counts as a key. */
function paste(text) {
  if (text.length > MAX_CHARS) {
    throw new Error("That is over a million characters. Name the file in your prompt instead.");
  }
  const spelled = (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return `\x1b[200~${text.replaceAll("\r\n", "\n").replace(ACTIVE, spelled)}\x1b[201~`;
}

/** refold reads no `!command`, `/command` or `@image` in a fence, and the text cannot close it. */
function fenced(heading, body) {
  const text = `${heading}\n${body.replace(/\n$/, "")}`;
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `\n${fence}\n${text}\n${fence}\n`;
}

/** `range` counts from zero, as VS Code's does. */
function selection(path, range, body) {
  const first = range.start.line + 1;
  const last = Math.max(first, range.end.line + (range.end.character > 0 ? 1 : 0));
  return fenced(`${path}:${first}${last > first ? `-${last}` : ""}`, body);
}

function problems(path, diagnostics) {
  const lines = [...diagnostics]
    .sort((a, b) => a.severity - b.severity || a.range.start.line - b.range.start.line)
    .slice(0, MAX_PROBLEMS)
    .map(({ range: { start }, severity, message, source }) => {
      const place = `${start.line + 1}:${start.character + 1}`;
      return `${place} ${SEVERITIES[severity]}: ${message}${source ? ` (${source})` : ""}`;
    });
  const more = diagnostics.length - lines.length;
  return fenced(`Problems in ${path}`, lines.concat(more ? `and ${more} more` : []).join("\n"));
}

module.exports = { paste, problems, selection };
