// The commands. What they know of sessions comes from refold's command line.
"use strict";

const vscode = require("vscode");
const program = require("./program");
const text = require("./text");

const DIFF_SCHEME = "refold-diff";
const PREVIEW_LINES = 25;
const diffs = new Map(); // By address, while the document is open.

/** Only a modal shows plain text. A notification makes links, even to commands, of file names. */
function tell(message, detail, ...buttons) {
  const lines = detail.trim().split("\n");
  const cut = lines.length - PREVIEW_LINES;
  if (cut > 1) lines.splice(PREVIEW_LINES - 5, cut, `… ${cut} more lines`);
  const options = { modal: true, detail: lines.join("\n") };
  return vscode.window.showInformationMessage(message, options, ...buttons);
}

async function currentFolder() {
  const { workspace, window } = vscode;
  if (!workspace.workspaceFolders?.length) throw new Error("Open a folder first.");
  const uri = window.activeTextEditor?.document.uri;
  const only = workspace.workspaceFolders.length === 1 && workspace.workspaceFolders[0];
  const folder =
    only || (uri && workspace.getWorkspaceFolder(uri)) || (await window.showWorkspaceFolderPick());
  return folder?.uri.fsPath;
}

function currentFile() {
  const editor = vscode.window.activeTextEditor;
  if (!editor) throw new Error("Open a file first.");
  return { editor, path: vscode.workspace.asRelativePath(editor.document.uri, false) };
}

/** The latest that has a prompt: a terminal that has just opened has an empty one. */
async function lastSession(folder) {
  const { stdout } = await program.run(folder, "sessions", "--json");
  const found = JSON.parse(stdout).find((each) => each.title);
  if (!found) throw new Error("refold has done nothing in this folder yet.");
  return found.session;
}

async function sendSelection(folder) {
  const { editor, path } = currentFile();
  const quoted = editor.selections
    .filter((range) => !range.isEmpty)
    .map((range) => text.selection(path, range, editor.document.getText(range)));
  if (!quoted.length) throw new Error("Select some text first.");
  await program.type(folder, quoted.join(""));
}

async function sendProblems(folder) {
  const { editor, path } = currentFile();
  const found = vscode.languages.getDiagnostics(editor.document.uri);
  if (!found.length) throw new Error(`There are no problems in ${path}.`);
  await program.type(folder, text.problems(path, found));
}

async function showDiff(folder) {
  const session = await lastSession(folder);
  const { turns } = JSON.parse((await program.run(folder, "status", session, "--json")).stdout);
  if (!turns) throw new Error("Every turn of the last session has been undone.");
  const { stdout } = await program.run(folder, "diff", session, "--turn", `${turns}`, "--json");
  const { files, ignored, uncertain, uncovered } = JSON.parse(stdout);
  const leftOut = [...ignored, ...uncertain, ...uncovered.map((gap) => gap.path)];
  if (!files.length && !leftOut.length) throw new Error(`Turn ${turns} changed no file.`);
  const notes = leftOut.map((path) => `# Not shown: ${JSON.stringify(path)}\n`);
  const path = `/refold turn ${turns}.diff`;
  const uri = vscode.Uri.from({ scheme: DIFF_SCHEME, path, query: `${Date.now()}` });
  diffs.set(uri.toString(), [...notes, ...files.map((file) => file.patch)].join(""));
  await vscode.window.showTextDocument(uri);
}

async function undo(folder) {
  const session = await lastSession(folder);
  let preview;
  try {
    preview = await program.run(folder, "undo", session, "--dry-run");
  } catch (error) {
    if (!(program.running(folder) && error.message.includes("open in another refold"))) throw error;
    await program.type(folder, "/undo"); // A session has one writer, and that is the terminal.
    vscode.window.setStatusBarMessage("refold: press Enter in the terminal to undo", 10_000);
    return;
  }
  if (await tell("Undo refold's last turn? Your own edits stay.", preview.stdout, "Undo")) {
    const done = await program.run(folder, "undo", session, "--yes");
    await tell("The turn is undone.", done.stdout);
  }
}

function activate(context) {
  const commands = { open: program.open, sendSelection, sendProblems, showDiff, undo };
  for (const [name, command] of Object.entries(commands)) {
    const guarded = async () => {
      try {
        const folder = await currentFolder();
        if (folder) await command(folder);
      } catch (error) {
        await tell("refold", error.message);
      }
    };
    context.subscriptions.push(vscode.commands.registerCommand(`refold.${name}`, guarded));
  }
  context.subscriptions.push(
    vscode.workspace.registerTextDocumentContentProvider(DIFF_SCHEME, {
      provideTextDocumentContent: (uri) => diffs.get(uri.toString()),
    }),
    vscode.workspace.onDidCloseTextDocument(({ uri }) => diffs.delete(uri.toString())),
  );
}

module.exports = { activate };
