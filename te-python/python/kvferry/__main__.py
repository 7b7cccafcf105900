"""The `kvferry` command."""

import signal
import sys
from collections.abc import Sequence

from kvferry import _native


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command with `args`, by default the process's own, and returns its status."""
    # Python's handler would only leave a note for an interpreter that is not running.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With -P, a folder called kvferry in the working directory is not taken for the package.
    launcher = [sys.executable, "-P", "-m", "kvferry"]
    return _native.run_command(launcher, ["kvferry", *(sys.argv[1:] if args is None else args)])


if __name__ == "__main__":
    sys.exit(main())
