"""/jobs: shows the output of background jobs as it arrives, and stops them."""

from functools import partial

from refold.cli.terminal import blocks, entries
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label, painted
from refold.cli.terminal.transcript import output_tail

_PREVIEW_ROWS, _PREVIEW_CHARS, _PRINTED_CHARS = 7, 4000, 30_000


async def jobs(app: TerminalApp, argument: str) -> None:
    if not (running := list(app.session.context.jobs.alive.items())):
        app.transcript.note("No job is running in the background.")
        return

    def preview(index: int, width: int) -> list[str]:
        job = running[index][1]
        text = job.output.recent(_PREVIEW_CHARS).rstrip() or "(no output yet)"
        ending = "" if job.alive else "\n(the job has ended)"
        return painted(output_tail(text + ending, width, _PREVIEW_ROWS))

    options = [Option(label(job.command), f"job {number}") for number, job in running]
    menu = Menu("Background jobs", options, preview=preview, is_live=True)
    if (chosen := await app.screen.choose(menu)) is None:
        return
    number, job = running[chosen]
    options = [Option("Print its recent output"), Option("Stop it")]
    chosen = await app.screen.choose(Menu(label(f"Job {number}: {job.command}"), options))
    if chosen == 0:
        heading = partial(blocks.job, f"Job {number}", "dim", job.command)
        output = job.output.recent(_PRINTED_CHARS)
        app.transcript.add(entries.command_result(heading, output, was_asked_for=True))
    elif chosen == 1 and job.alive:
        app.transcript.stopped_jobs.add(number)
        await app.session.stop_job(number)
