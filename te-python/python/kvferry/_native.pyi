# The classes are described in the stubs of the modules that export them.

from collections.abc import Sequence

__version__: str

def run_command(launcher: Sequence[str], args: Sequence[str]) -> int: ...
def shut_down() -> None: ...
