"""The command line. Start reading at app.py.

Each layer imports only the layers below it:

app                      the `refold` command and its options
commands/                the subcommands
terminal/, editor/,      the interfaces: interactive, editor protocol, HTML page and `refold -p`
html/, headless
actions/, progress       commands that every interface shares; progress lines on stderr
present/                 the text that every interface shows
the other modules        shared arguments and options, standard input, and output
"""

import gc
import sys


def main() -> None:
    gc.disable()  # Imports create no garbage, and collecting during them slows start-up by 10%.
    try:
        from refold.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    gc.freeze()  # Skip the collection at exit too.
    sys.exit(code)


# CPython keeps frames in blocks of 16 kB, and maps and unmaps a block for each call that crosses
# the end of one. A loop at that depth then costs thousands of system calls, and 10 ms of start-up.
# This frame gets a block of 1 MB, half of which is left for all the calls below it.
main.__code__ = main.__code__.replace(co_stacksize=2**16)
