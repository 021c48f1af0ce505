"""The `camber` command. PyTorch is imported only once the arguments are found in order."""

import io
import sys
from collections.abc import Sequence

from camber.cli.arguments import parse
from camber.cli.failures import one_line

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a narrow encoding must not cost the report
    options = parse(argv)
    try:
        from camber.cli.commands import run

        run(options)
    except KeyboardInterrupt:
        print("camber: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if options.traceback:
            raise
        print(f"camber: error: {one_line(error)}", file=sys.stderr)
        return 1
    return 0
