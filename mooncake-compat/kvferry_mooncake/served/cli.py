"""The command `mooncake_master`."""

import sys

from kvferry_mooncake._commands import master as main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
