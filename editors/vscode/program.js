// Running refold: on a terminal, or for its output. No shell ever reads what is passed.
"use strict";

const execFile = require("node:util").promisify(require("node:child_process").execFile);
const { setTimeout: sleep } = require("node:timers/promises");
const vscode = require("vscode");
const { paste } = require("./text");

const START_MS = 15_000;
const terminals = new Map(); // By folder.
const setting = (name) => vscode.workspace.getConfiguration("refold").get(name);

/** Resolves to { stdout, stderr }, and rejects with refold's own words. */
async function run(folder, ...args) {
  const progress = { location: vscode.ProgressLocation.Window, title: `refold ${args[0]}` };
  try {
    return await vscode.window.withProgress(progress, () =>
      execFile(setting("path"), ["-C", folder, ...args], { maxBuffer: 2 ** 27 }),
    );
  } catch (error) {
    const isMissing = error.code === "ENOENT";
    const missing = `There is no program ${setting("path")}. Install refold, or set refold.path.`;
    throw new Error(isMissing ? missing : error.stderr?.trim() || error.message);
  }
}

function running(folder) {
  const terminal = terminals.get(folder);
  return terminal?.exitStatus ? undefined : terminal;
}

async function open(folder) {
  if (!running(folder)) {
    await run(folder, "--version"); // A terminal that cannot start says little about why.
  }
  const terminal =
    running(folder) ??
    vscode.window.createTerminal({
      name: "refold",
      cwd: folder,
      // In place of a shell, so that once it has quit there is nothing to run a paste.
      shellPath: setting("path"),
      shellArgs: setting("arguments"),
      hideFromUser: true, // Until shown. Other extensions type into terminals that start visible.
      isTransient: true,
    });
  terminals.set(folder, terminal);
  terminal.show();
  return terminal;
}

/** Adds to the draft. Enter is left to the user, since it could answer a question. */
async function type(folder, text) {
  const pasted = paste(text);
  const terminal = await open(folder);
  await listening(terminal);
  terminal.sendText(pasted, false);
}

/** Until refold takes keys one by one, the terminal would echo a paste and cut its long lines. */
async function listening(terminal) {
  const pid = await terminal.processId;
  for (const began = Date.now(); Date.now() - began < START_MS; await sleep(50)) {
    if (terminal.exitStatus) break;
    const modes = await execFile("stty", await sttyArguments(pid)).catch(() => ({ stdout: "" }));
    if (modes.stdout.includes("-icanon")) return;
  }
  throw new Error("refold is not at its prompt, so nothing was sent.");
}

async function sttyArguments(pid) {
  if (process.platform === "linux") return ["-F", `/proc/${pid}/fd/0`, "-a"];
  const { stdout } = await execFile("ps", ["-o", "tty=", "-p", `${pid}`]);
  return ["-f", `/dev/${stdout.trim()}`, "-a"];
}

module.exports = { open, run, running, type };
