"""The command line."""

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
