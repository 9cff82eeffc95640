"""A scripted session with a bit of everything: a fix, a wrong turn, an undo and a user's edit."""

import anyio

from support.scripted_provider import Patch, Reply, ScriptedProvider, Shell, ToolCall, Usage

_TOTALS = """\
from decimal import Decimal

VAT = Decimal("0.19")


def total(lines):
    net = sum(price * count for price, count in lines)
    return Decimal(str(round(float(net * (1 + VAT)), 2)))
"""
_TESTS = """\
import unittest
from decimal import Decimal

from totals import total


class TotalTest(unittest.TestCase):
    def test_whole_cents(self):
        self.assertEqual(total([(Decimal("10.00"), 2)]), Decimal("23.80"))

    def test_half_a_cent_rounds_up(self):
        self.assertEqual(total([(Decimal("1.50"), 1)]), Decimal("1.79"))
"""
_FIX = """\
*** Begin Patch
*** Update File: totals.py
@@
-from decimal import Decimal
+from decimal import ROUND_HALF_UP, Decimal
@@ def total(lines):
-    return Decimal(str(round(float(net * (1 + VAT)), 2)))
+    return (net * (1 + VAT)).quantize(Decimal("0.01"), ROUND_HALF_UP)
*** End Patch
"""
_NOTE = """\
*** Begin Patch
*** Add File: CHANGES.md
+- Totals round half a cent up, as invoices must.
*** End Patch
"""
_ANSWER = """\
Totals went through `float`, where **1.785 is stored as 1.78499…** and rounds down.

| Net | Before | Now |
|---|---|---|
| 1.50 | 1.78 | 1.79 |

- `total()` now stays in `Decimal` and rounds half up.
- Both tests pass.
"""
_TEST = Shell("python3 -B -m unittest -q")


def _plan(*statuses):
    steps = zip(("Add a changelog entry", "Run the tests"), statuses, strict=True)
    return ToolCall("update_plan", {"plan": [{"step": s, "status": done} for s, done in steps]})


def record(user):
    user.write("totals.py", _TOTALS)
    user.write("test_totals.py", _TESTS)
    steps = [
        (2100, "", "One cent suggests rounding. The tests should show which case.", [_TEST]),
        (
            3400,
            "`1.785` goes through a float, which rounds it down. It should stay a `Decimal`.",
            "",
            [Shell("cat totals.py"), Patch(_FIX)],
        ),
        (5200, "", "", [_TEST]),
        (5900, _ANSWER, "", []),
        (6500, "", "", [Shell("sed -i 's/VAT/TAX_RATE/g' totals.py && rm test_totals.py")]),
        (7600, "Renamed it, and removed the old tests.", "", []),
        (6600, "", "", [_plan("in_progress", "pending"), Shell("ls")]),
        (7900, "", "There is no changelog yet.", [Patch(_NOTE)]),
        (9100, "", "", [_TEST]),
        (9800, "", "", [_plan("completed", "completed")]),
        (10300, "Added `CHANGES.md`. The tests still pass.", "", []),
    ]
    script, cached = [], 0
    for tokens, text, reasoning, calls in steps:
        usage = Usage(tokens, 40 + 3 * len(text + reasoning), min(cached, tokens - 700))
        script.append(Reply(text, reasoning, calls, usage))
        cached = tokens

    async def work():
        async with user.session(provider) as session:
            await session.run("Some invoices are one cent short. Find out why and fix it.")
            await session.run("Rename VAT and tidy up")
            await session.rollback("undo")
            user.write("totals.py", '"""Invoice totals."""\n\n' + user.read("totals.py"))
            await session.run("Note the fix in a changelog")

    with ScriptedProvider(script) as provider:
        anyio.run(work)
    return provider.turns
