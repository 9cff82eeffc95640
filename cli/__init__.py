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
