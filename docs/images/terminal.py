"""Draws terminal.png again: the real program in a pseudo-terminal, with a scripted model."""

import html
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from support.browser import chromium
from support.scripted_provider import Patch, Reply, Shell, Usage
from support.terminal import ESC, terminal
from support.user import User

COLUMNS = 88
COLOURS = {
    "default": "#d8dee9",
    "red": "#f47067",
    "green": "#7ec77f",
    "brown": "#e3b341",
    "blue": "#6cb6ff",
    "magenta": "#dcbdfb",
    "cyan": "#56d4dd",
}
PAGE = """<meta charset="utf-8"><body style="margin:0"><pre style="display:inline-block; margin:0;
padding:22px; border-radius:10px; background:#1b1f27; font-variant-ligatures:none;
font:14px/1.32 'JetBrains Mono', 'DejaVu Sans Mono', monospace">{}</pre>"""
STATS = "def mean(values):\n    return sum(values) // len(values)\n"
TESTS = """import unittest, stats
class Test(unittest.TestCase):
    def test_mean(self): self.assertEqual(stats.mean([1, 2]), 1.5)
"""
FIX = """*** Begin Patch
*** Update File: stats.py
@@
-    return sum(values) // len(values)
+    return sum(values) / len(values)
*** End Patch"""
SCRIPT = [
    Reply(calls=[Shell("ls"), Shell("grep -n mean stats.py test_stats.py")]),
    Reply(calls=[Shell("cat stats.py"), Shell("cat test_stats.py")]),
    Reply(
        "`//` rounds down, so the fraction is lost.",
        "A mean of 1 for [1, 2] smells of integer division.",
        [Patch(FIX), Shell("python3 -B -m unittest -q")],
        Usage(3400, 260, 1900),
        pace_s=0.3,
    ),
    Reply("`mean()` now keeps the fraction. **The test passes.**", usage=Usage(4100, 40, 3600)),
    Reply(
        calls=[Shell("sed -i 's/mean/average/g' stats.py && rm test_stats.py")],
        usage=Usage(4300, 70, 4100),
        pace_s=0.2,
    ),
    Reply("Renamed it, and removed the old test.", usage=Usage(4500, 20, 4300)),
]


def span(cell):
    colour = COLOURS[cell.fg] + "8c" * cell.blink
    style = f"display:inline-block; width:1ch; color:{colour};"
    style += f"background:#{cell.bg};" * (cell.bg != "default")
    style += "font-weight:bold;" * cell.bold + "font-style:italic;" * cell.italics
    return f'<span style="{style}">{html.escape(cell.data)}</span>'


with tempfile.TemporaryDirectory() as folder:
    user = User(Path(folder).resolve())
    user.project = user.project.rename(user.home.with_name("stats"))
    user.write("stats.py", STATS)
    user.write("test_stats.py", TESTS)
    colours = {"background": "1b/1f/27", "env": {"COLORTERM": "truecolor"}}
    with terminal(user, SCRIPT, columns=COLUMNS, rows=70, **colours) as t:
        t.ask("mean([1, 2]) gives 1. Find out why and fix it.")
        t.ask("Rename it to average and tidy up")
        t.press(ESC, ESC)
        t.choose("Rename it")
        t.see("Files and conversation")
        rows = t.rows[1 : len(t.text.splitlines())]
    with chromium() as browser:
        page = browser.new_page(device_scale_factor=1.5)
        page.set_content(PAGE.format("\n".join("".join(map(span, row)) for row in rows)))
        picture = Path(__file__).with_name("terminal.png")
        page.locator("pre").screenshot(path=picture, omit_background=True)
