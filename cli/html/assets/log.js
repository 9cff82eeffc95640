// Indexes the data of the session and of its subagents.

function indexed(log, number, task) {
  const [eventsBySeq, itemsBySeq, writersBySeq] = [log.events, log.items, log.writers].map((list) =>
    new Map(list.map((entry) => [entry.seq, entry])));
  Object.assign(log, { number, task, eventsBySeq, itemsBySeq, writersBySeq });
  for (const item of log.items) Object.assign(item, { log, tags: item.tags ?? [], files: item.files ?? [] });
  return log;
}

const lead = indexed(JSON.parse(byId("session").textContent), 0, null);
// A task's number is its index here. The entry is null if its log is missing.
const logs = [lead, ...lead.tasks.map((task, index) => task.work && indexed(task.work, index + 1, task))];
let session = null; // The log that the page shows.

/** Returns the logs that the summary and the filters cover: a session includes its subagents. */
const logsShown = () => (session === lead ? logs.filter(Boolean) : [session]);
const countTagged = (...tags) =>
  logsShown().flatMap((log) => log.items).filter((item) => tags.every((tag) => item.tags.includes(tag))).length;

const eventAt = (seq, log = session) => log.eventsBySeq.get(seq);
const eventOf = (item) => eventAt(item.seq, item.log);
const writerAt = (seq) => session.writersBySeq.get(seq);
const logOfSubagent = (id) => logs.find((log) => id && log?.task?.named === id);
const taskName = ({ task, role }) => `Task ${task}, ${role}`;

/** Returns a prompt's text. The work that `compare` adopts has its prompt in its own event. */
const promptAt = (seq, log = session) => eventAt(seq, log).text ?? eventAt(seq, log).prompt ?? "";

/** Returns the last entry of `list` that is not after `seq`, or else the first. */
const entryAt = (list, seq) => list.findLast((entry) => entry.seq <= seq) ?? list[0];
