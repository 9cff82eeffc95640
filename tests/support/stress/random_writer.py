"""python random_writer.py SEED COUNT: changes the agent's files with many kinds of system call."""

import ctypes
import mmap
import os
import random
import shutil
import sys
import time
from contextlib import suppress

chance = random.Random(sys.argv[1])
held = []


def name():
    inside = chance.choice(["", "", "", "agent_folder/", "agent_folder/inner/", "agent_other/"])
    return f"{chance.choice(['src', 'data'])}/{inside}agent{chance.randrange(6)}"


def folder():
    return f"{chance.choice(['src', 'data'])}/agent_{chance.choice(['folder', 'other'])}"


def write(path, mode="w"):
    with open(path, mode) as file:
        file.write(f"by the agent {chance.random()}\n")


def replace():
    write(draft := f"{(path := name())}.draft")
    os.replace(draft, path)


def through_a_mapping():
    with open(name(), "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[0] = chance.randrange(256)


def by_a_folders_descriptor():
    descriptor = os.open(folder(), os.O_RDONLY)
    try:
        os.close(
            os.open("../agent5", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=descriptor)
        )
    finally:
        os.close(descriptor)


def write_to_a_held_file():
    os.write(held[-1], b"much later\n")
    if chance.random() < 0.5:
        os.close(held.pop())


WAYS = [
    lambda: write(name()),
    lambda: write(name(), "a"),
    lambda: write(name(), "x"),
    lambda: write(f"{chance.choice(['src', 'data'])}/both", "a"),
    replace,
    through_a_mapping,
    by_a_folders_descriptor,
    lambda: held.append(os.open(name(), os.O_WRONLY | os.O_APPEND)),
    write_to_a_held_file,
    lambda: os.truncate(name(), 5),
    lambda: os.unlink(name()),
    lambda: os.rename(name(), name()),
    lambda: ctypes.CDLL(None).renameat2(-100, name().encode(), -100, name().encode(), 2),
    lambda: os.link(name(), name(), follow_symlinks=False),
    lambda: os.symlink(f"agent{chance.randrange(6)}", name()),
    lambda: os.chmod(name(), chance.choice([0o600, 0o644, 0o755])),
    lambda: os.utime(name(), (0, chance.randrange(10**9))),
    lambda: os.mkdir(folder()),
    lambda: os.rename(folder(), folder()),
    lambda: shutil.rmtree(folder()),
]

if __name__ == "__main__":
    write("src/agent_started")
    for _ in range(int(sys.argv[2])):
        with suppress(OSError, ValueError, IndexError):
            chance.choice(WAYS)()
        time.sleep(chance.choice([0, 0, 0.001]))
