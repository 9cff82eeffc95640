"""The pytest plugin: each exported session is a replay test, and a fixture scripts the model.

pytest loads this module in every run, so everything else is imported on first use. It lives in
`refold.cli` because importing that package, unlike `refold.runtime`, loads nothing more.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest import TerminalReporter

    from refold.runtime.testing import ScriptedModel

_DIFFERED = "replay differences"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("refold", "replaying exported refold sessions (*.refold)")
    group.addoption(
        "--refold-exec",
        action="store_true",
        help="also run their commands and patches again, in a temporary folder",
    )
    group.addoption(
        "--refold-link",
        action="append",
        default=[],
        metavar="PATH",
        help="with --refold-exec, link a folder of the root directory, such as .venv",
    )
    group.addoption(
        "--refold-strict",
        action="store_true",
        help="also fail where only a request's wording or a command's output differs",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "refold_replay: the replay of an exported refold session")
    if config.getoption("refold_link") and not config.getoption("refold_exec"):
        raise pytest.UsageError("--refold-link goes with --refold-exec")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix == ".refold":
        return ExportedSession.from_parent(parent, path=file_path)
    return None


def pytest_terminal_summary(terminalreporter: "TerminalReporter") -> None:
    """Show the replays that passed although something was worded or printed differently."""
    for report in terminalreporter.getreports("passed"):
        for title, text in getattr(report, "sections", ()):
            if title == f"Captured {_DIFFERED} call":
                terminalreporter.section(f"{report.nodeid} passed with differences", "-")
                terminalreporter.line(text)


@pytest.fixture
def scripted_model(tmp_path_factory: pytest.TempPathFactory) -> "ScriptedModel":
    """Provide a model that gives the replies you `add`. Its sessions are not kept in ~/.refold."""
    from refold.runtime.testing import ScriptedModel

    return ScriptedModel(home=tmp_path_factory.mktemp("refold-home"))


class ExportedSession(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = Replay.from_parent(self, name="replay")
        item.add_marker("refold_replay")
        yield item


class Replay(pytest.Item):
    def runtest(self) -> None:
        from refold.cli.output import plain
        from refold.cli.present.replay_text import report_lines
        from refold.events.errors import RefoldError
        from refold.events.store.home import Home
        from refold.runtime.history.replay.run import replay

        option = self.config.getoption
        try:
            report = replay(
                self.path,
                Home.named_in(os.environ),
                self.config.rootpath,
                execute=option("refold_exec"),
                links=option("refold_link"),
            )
        except RefoldError as error:
            raise pytest.fail.Exception(plain(str(error)), pytrace=False) from None
        text = plain("\n".join(line for line, _ in report_lines(report)))
        if not report.passes(strict=option("refold_strict")):
            pytest.fail(text, pytrace=False)
        if not (report.decisions or report.calls):
            pytest.skip(text)
        # Not a warning, which would fail the test in a project with `filterwarnings = error`.
        self.add_report_section("call", _DIFFERED if report.differences else "replay", text)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"replay of {self.path.name}"
