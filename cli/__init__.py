"""The command line. Start reading at app.py.

app, headless        `refold` itself, and `refold -p`
commands/            the subcommands
interactive/         the terminal
acp/                 the editor protocol
view/                the HTML page
wording/             what they all say
arguments, options   the arguments and flags that commands share
terminal, tables     writing to the user
progress, waiting    showing that work goes on
piped                reading standard input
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
