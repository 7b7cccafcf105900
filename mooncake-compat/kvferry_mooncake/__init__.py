"""The import hook that gives Mooncake's names to kvferry, whether or not Mooncake is installed.

The modules of `served` take the place of Mooncake's own. Those of `standalone` are the package
`mooncake` where there is no other. No file lies in Mooncake's folder, so neither installation can
overwrite the other.

Every interpreter runs this at its start, so it imports nothing until `mooncake` is asked for.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "mooncake":
            return None
        from kvferry_mooncake import _modules

        return _modules.find(name)


FINDER = Finder()


def install() -> None:
    """Called by `kvferry_mooncake.pth`. Call it yourself where Python reads no such file."""
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
