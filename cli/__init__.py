"""The command line. Start reading at app.py.

app, headless        `refold` itself, and `refold -p`
commands/            the subcommands
terminal/            the terminal
editor/              the editor protocol
html/                the HTML page
present/             what they all say
arguments, options   the arguments and flags that commands share
output, tables       writing to the user
progress, spinner    showing that work goes on
stdin                reading standard input
"""

import gc
import sys


def main() -> None:
    gc.disable()  # Imports make no garbage, and collecting during them costs a tenth of a start.
    try:
        from refold.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 130
    gc.freeze()  # Nor is there any point in collecting on the way out.
    sys.exit(code)
