"""Tells a failure that the sandbox caused from one that the command did."""

from refold.events.types import Confinement

DENIED = (b"Read-only file system", b"Permission denied", b"Device or resource busy")
OFFLINE = (
    b"Network is unreachable",
    b"Could not resolve host",
    b"Temporary failure in name resolution",
    b"EAI_AGAIN",
    b"dns error",
)
REFUSED = b"Operation not permitted"


def explain(output: bytes, confinement: Confinement) -> list[str]:
    """Notes on the end of a failed command's output."""
    denials = [line for line in output.splitlines() if any(sign in line for sign in DENIED)]
    notes = []
    if any(b".git" in line for line in denials):
        notes.append(
            "The sandbox lets .git change only in a command made of plain git calls (add, commit, "
            "switch, stash, merge, rebase, reset), so run those on their own. Pruning history and "
            "changing git's hooks or config are never allowed; `git -c user.name=...` works."
        )
    elif denials:
        notes.append(
            "This may be the sandbox: commands can write only the workspace and $TMPDIR, "
            "and cannot read credentials."
        )
    if any(sign in output for sign in OFFLINE):
        notes.append("The sandbox has no network.")
    elif REFUSED in output:
        loopback = ", and on Landlock loopback too" if confinement.backend == "landlock" else ""
        notes.append(
            f"This may be the sandbox: it refuses root's privileges, the network, named Unix "
            f"sockets{loopback}."
        )
    return notes
