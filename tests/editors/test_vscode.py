"""The extension. To use it in a browser, set REFOLD_TEST_CODE_SERVER to that program, and
REFOLD_TEST_NODE_MODULES to a node_modules that has @vscode/vsce. Screenshots stay in tmp_path.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from refold.events import VERSION
from support.browser import CHROMIUM, chromium
from support.scripted_provider import ScriptedProvider
from support.user import DONE, shell, wait_until

EXTENSION = Path(__file__).parents[2] / "editors" / "vscode"
CODE_SERVER = os.environ.get("REFOLD_TEST_CODE_SERVER")
MODULES = os.environ.get("REFOLD_TEST_NODE_MODULES")
HOSTILE = "\x1b[201~\r!touch injected\r\x03\x9b201~ ```\n@private.png \u202e\n"
SETTINGS = {
    "telemetry.telemetryLevel": "off",
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "remote.autoForwardPorts": False,
    "json.schemaDownload.enable": False,
    "workbench.enableExperiments": False,
    "workbench.startupEditor": "none",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "chat.disableAIFeatures": True,
    "terminal.integrated.gpuAcceleration": "off",  # So that its text is in the page.
}


def test_the_extension_has_refolds_version():
    assert json.loads((EXTENSION / "package.json").read_text())["version"] == VERSION


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
def test_a_files_name_and_text_stay_text(user):
    script = """
        const { paste, selection } = require("./text");
        const range = { start: { line: 2 }, end: { line: 5, character: 0 } };
        process.stdout.write(paste(selection(process.argv[1], range, process.argv[1])));
    """
    typed = subprocess.check_output(["node", "-e", script, HOSTILE], cwd=EXTENSION).decode()

    pasted = re.fullmatch(r"\x1b\[200~(\n````\n[ -~\n]*:3-5\n[ -~\n]*\n````\n)\x1b\[201~", typed)[1]
    user.write("private.png", b"\x89PNG\r\n\x1a\n")
    user.ask(pasted).expect()
    assert "images" not in user.events("user_message")[0]


@contextmanager
def code_server(user):
    """With the packed extension installed. Yields its address."""
    package = user.root / "refold.vsix"
    pack = [f"{MODULES}/.bin/vsce", "package", "--no-dependencies", "--allow-missing-repository"]
    subprocess.run([*pack, "--skip-license", "-o", package], cwd=EXTENSION, check=True)
    settings = user.root / "code" / "User" / "settings.json"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps(SETTINGS))
    path = f"{Path(CODE_SERVER).parent}:{user.env['PATH']}"  # It needs the Node that it came with.
    (user.home.parent / ".profile").write_text(f"PATH={shlex.quote(path)}\n")  # It asks a shell.
    env = user.env | {"PATH": path, "EXTENSIONS_GALLERY": "{}"}
    command = [CODE_SERVER, "--user-data-dir", user.root / "code"]
    command += ["--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"]
    subprocess.run([*command, "--install-extension", package], env=env, check=True)
    command += ["--auth", "none", "--bind-addr", "127.0.0.1:0", "--disable-proxy"]
    log = user.root / "code-server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, start_new_session=True) as server,
    ):
        try:
            wait_until(lambda: "listening on http" in log.read_text())
            yield re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.mark.skipif(
    not (CODE_SERVER and MODULES and CHROMIUM), reason="needs code-server, vsce and Chromium"
)
def test_each_command_works_in_code_server(user, installed):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    long_line = "x" * 5000  # More than a terminal takes before refold is listening.
    user.write("a.json", f'{{"a": 1,, "b": "{long_line}"}}\n// \x1b[201~\n!touch injected\n')
    made = "[x](command:workbench.action.quit).txt"
    script = [shell(f"echo fixed > '{made}'"), DONE, shell("echo again > again.txt"), DONE]

    def command(title):
        page.keyboard.press("F1")
        page.locator(".quick-input-box input").fill(f">{title}")
        page.locator(".quick-input-list .monaco-list-row", has_text=title).first.click()

    def look(name, where, text):
        try:
            expect(page.locator(where).first).to_contain_text(text)
        finally:
            page.screenshot(path=user.root / f"{name}.png")

    def answer(name, text, button):
        look(name, ".monaco-dialog-box", text)
        page.locator(".monaco-dialog-box").get_by_role("button", name=button, exact=True).click()

    def send(turns):
        page.wait_for_timeout(300)  # An Enter that is faster counts as pasted.
        page.locator(".xterm-helper-textarea").press("Enter")
        wait_until(lambda: user.logged().count(b'"turn_ended"') == turns)

    with ScriptedProvider(script) as provider:
        installed(provider)
        with code_server(user) as address, chromium() as browser:
            page = browser.new_page(viewport={"width": 1200, "height": 800})
            page.route(lambda url: not url.startswith(address), lambda route: route.abort())
            page.goto(f"{address}/?folder={user.project}")
            page.get_by_role("treeitem", name="a.json").dblclick(timeout=60_000)
            look("0-opened", ".statusbar [id='status.problems']", re.compile("[1-9]"))
            command("Undo the Last Turn")
            answer("1-nothing", "has done nothing", "OK")

            page.locator(".view-lines").first.click(position={"x": 30, "y": 8})
            page.keyboard.press("Control+A")
            command("Send Selection to refold")
            look("2-selection", ".xterm-rows", "Pasted #1")
            assert b"user_message" not in user.logged()
            send(turns=1)
            command("Send Problems to refold")
            look("3-problems", ".xterm-rows", re.compile("Problems in a.json|Pasted #2"))
            send(turns=2)
            selection, problems = (event["text"] for event in user.events("user_message"))
            assert "a.json:1-3\n" in selection and long_line in selection
            assert "1:9 error: Property expected" in problems

            command("Show the Last Turn's Diff")
            look("4-diff", ".editor-instance .view-lines", "+again")
            command("Undo the Last Turn")
            look("5-undo-in-terminal", ".xterm-rows", "/undo")
            send(turns=2)
            look("6-preview-in-terminal", ".xterm-rows", "This changes")
            send(turns=2)
            wait_until(lambda: "again.txt" not in user.files())

            command("Terminal: Kill All Terminals")
            wait_until(lambda: user.run("undo", "--dry-run").code == 0)
            user.write("mine.txt", "mine")
            command("Undo the Last Turn")
            answer("7-undo", f"D {made}", "Undo")
            answer("8-undone", "Changed 1 path", "OK")

    assert sorted(user.files()) == ["a.json", "mine.txt"]
