"""Delete files and folder trees, whatever permissions and depth a command gave them."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_MAX_DEPTH = 32  # Each level keeps a descriptor open.
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists. Symbolic links are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    with suppress(FileNotFoundError):  # Another process may be deleting it too.
        unlock(path)
        root = os.open(path, _OPEN_FOLDER)
        try:
            while _empty(root, root, 0):
                pass
        finally:
            os.close(root)
        path.rmdir()


def unlock(path: str | Path, mode: int | None = None, folder: int | None = None) -> None:
    """Give the owner full access to a folder, or read access to a file."""
    mode = mode or os.lstat(path, dir_fd=folder).st_mode
    needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
    if mode & needed != needed and not stat.S_ISLNK(mode):
        os.chmod(path, mode | needed, dir_fd=folder)


def _empty(folder: int, root: int, depth: int) -> bool:
    """Empty a folder. Move subfolders that are too deep to `root`, and return whether any were."""
    moved = False
    for entry in list(os.scandir(folder)):
        with suppress(FileNotFoundError):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.name, dir_fd=folder)
                continue
            unlock(entry.name, folder=folder)
            if depth == _MAX_DEPTH:
                os.rename(entry.name, os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=root)
                moved = True
                continue
            inner = os.open(entry.name, _OPEN_FOLDER, dir_fd=folder)
            try:
                moved |= _empty(inner, root, depth + 1)
            finally:
                os.close(inner)
            os.rmdir(entry.name, dir_fd=folder)
    return moved
