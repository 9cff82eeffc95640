"""A Python that was built for older systems, as conda's is, lacks some calls of newer kernels."""

from support.user import DONE, shell

OLDER_BUILD = """
import os, signal
for name in "memfd_create", "pidfd_open", "copy_file_range":
    vars(os).pop(name, None)
vars(signal).pop("pidfd_send_signal", None)
"""


def test_a_command_runs_and_is_undone_without_the_newer_calls(user):
    site = user.keep("site/sitecustomize.py", OLDER_BUILD).parent
    user.env["PYTHONPATH"] = str(site)
    user.write("a.txt", "old\n")

    user.ask("Go.", [shell("echo new > a.txt"), DONE]).expect()
    assert user.read("a.txt") == "new\n"
    user.run("undo", "--yes").expect()
    assert user.read("a.txt") == "old\n"
