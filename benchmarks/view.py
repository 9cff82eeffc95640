"""Time the page that `view` writes, in a browser, on a scripted session of 1,000 steps."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import anyio

from support.browser import chromium
from support.scripted_provider import Patch, Reply, ScriptedProvider, Shell, Usage
from support.user import User

TURNS, STEPS_IN_A_TURN = 20, 50
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def step(number):
    lines = "".join(f"+value_{line} = compute({line}, {number})\n" for line in range(20))
    patch = Patch(f"*** Begin Patch\n*** Add File: src/m{number}.py\n{lines}*** End Patch")
    call = Shell("seq -f 'line %g of what this command printed' 40") if number % 4 else patch
    return Reply(
        text=f"Step {number}: `m{number}.py` **may** matter.\n\n- one\n- two",
        reasoning=["Let me think about this. "] * 30,
        calls=[call] if (number + 1) % STEPS_IN_A_TURN else [],
        usage=Usage(2000 + 600 * number, 300, 600 * number),
    )


async def record(user):
    with ScriptedProvider([step(number) for number in range(TURNS * STEPS_IN_A_TURN)]) as provider:
        async with user.session(provider) as session:
            for turn in range(TURNS):
                await session.run(f"Task {turn}")
                for request in provider.turns:
                    request.body = b""


@contextmanager
def timed(name):
    """Print the processor time of the page's main thread, which other load barely changes."""

    def used():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    before = used()
    yield
    page.evaluate(PAINTED)
    print(f"{name:<28}{used() - before:.2f} s")


with tempfile.TemporaryDirectory() as folder:
    user, path = User(Path(folder)), Path(folder, "page.html")
    anyio.run(record, user)
    user.run("view", "-o", path).expect()
    print(f"log {user.log.stat().st_size / 1e6:.1f} MB, page {path.stat().st_size / 1e6:.1f} MB")
    with chromium() as browser:
        page = browser.new_page()
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        with timed("open, until painted"):
            page.goto(path.as_uri())
        with timed("open the last event"):
            page.evaluate("[...document.querySelectorAll('a.seq')].at(-1).click()")
        with timed("rebuild the last request"):
            page.click(".tabs [title=Request]")
            page.wait_for_selector(".verdict .chip")
        with timed("the first search"):
            page.fill("#search", "compute(7")
        with timed("the next search"):
            page.fill("#search", "compute(8")
        with timed("the net diff"):
            page.click("#views [value=files]")
        with timed("back to the whole timeline"):
            page.evaluate("location.hash = 'all'")
