"""Deleting what a command has made."""

import errno
import os
import shutil
import stat
import subprocess
from pathlib import Path


def remove(path: Path) -> None:
    """Delete whatever is there, however a command left its permissions. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        unlock(path)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                unlock(Path(parent, name))
        shutil.rmtree(path)
    except (RecursionError, OSError) as error:
        # A command can nest folders deeper than Python recurses, or than a path can be long.
        rm = ["rm", "-rf", "--", os.fspath(path)]
        if subprocess.run(rm, env={"PATH": os.defpath}, capture_output=True).returncode:
            raise OSError(errno.ENOTEMPTY, "it cannot be removed", str(path)) from error


def unlock(path: str | Path, mode: int | None = None) -> None:
    """Give the owner back the use of a folder, or the reading of a file."""
    mode = mode or os.lstat(path).st_mode
    needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
    if mode & needed != needed and not stat.S_ISLNK(mode):
        os.chmod(path, mode | needed)
