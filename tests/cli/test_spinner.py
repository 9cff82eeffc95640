import fcntl
from contextlib import closing

from support.terminal import Terminal
from support.user import DONE, shell


def test_a_slow_command_counts_the_seconds_and_leaves_no_trace_of_that(user):
    user.ask("Go.", [shell("echo 1 > a"), DONE]).expect()
    with (user.home / "blobs" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with closing(Terminal(user, "gc")) as terminal:
            terminal.see("looking for unused blobs…")
            lock.close()

            assert terminal.exit_code() == 0
            assert terminal.text.startswith("logs ") and "…" not in terminal.text


def test_no_count_is_drawn_over_a_question(user):
    user.ask("Go.").expect()
    with closing(Terminal(user, "delete", "last")) as terminal:
        terminal.see("for good? [y/N]")
        terminal.read(1.3)

        assert (
            terminal.caret_line.endswith("[y/N]")
            and b"deleting" not in terminal.raw.partition(b"[y/N]")[2]
        )
