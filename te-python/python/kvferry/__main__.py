"""The `kvferry` command."""

import signal
import sys
from collections.abc import Sequence

from kvferry import _native

# Like `-m kvferry`, but a folder of that name in the working directory is not imported.
_LAUNCH = (
    "import sys; sys.path = [folder for folder in sys.path if folder]; "
    "from kvferry.__main__ import main; sys.exit(main())"
)


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command with `args`, by default the process's own, and returns its status."""
    # Python's handler would only leave a note for an interpreter that is not running.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher = [sys.executable, "-c", _LAUNCH]
    return _native.run_command(launcher, ["kvferry", *(sys.argv[1:] if args is None else args)])


if __name__ == "__main__":
    sys.exit(main())
