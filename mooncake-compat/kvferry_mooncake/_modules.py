"""Who serves each module of `mooncake`."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from kvferry_mooncake import FINDER

SWITCH = "KVFERRY_SERVE_MOONCAKE"

_SERVED = Path(__file__).with_name("served")
_STANDALONE = Path(__file__).with_name("standalone")


def find(name: str) -> ModuleSpec | None:
    """None leaves the module to Python's other finders."""
    if name == "mooncake":
        return None if mooncakes_package() else _standalone_package()
    served = PathFinder.find_spec(name, [str(_SERVED)]) if name.count(".") == 1 else None
    if served is None:
        return None
    _announce()
    if not is_serving():
        return None
    if importlib.util.find_spec("kvferry") is None:
        raise ImportError(
            f"kvferry-mooncake-compat gives {name} to kvferry, which is not installed; "
            f"install it, or set {SWITCH}=0 for Mooncake's own"
        )
    return served


@functools.cache
def is_serving() -> bool:
    """Read once, so that a process never has one's store and the other's engine."""
    text = os.environ.get(SWITCH, "").strip().lower()
    if text in ("0", "false", "no", "off"):
        return False
    if text in ("", "1", "true", "yes", "on"):
        return True
    raise ImportError(f"{SWITCH} must be 0 or 1, not {text!r}")


def mooncakes_package() -> ModuleSpec | None:
    """Mooncake's own. The folder that it leaves behind when it is uninstalled does not count."""
    spec = _found_by_others()
    return spec if spec and spec.origin else None


@functools.cache
def mooncakes_own(module: str) -> ModuleType | None:
    """The module that one of `served` hides, loaded under another name."""
    package = mooncakes_package()
    folders = package and package.submodule_search_locations
    spec = PathFinder.find_spec(f"{__name__}.{module}", folders or [])
    if spec is None or spec.loader is None:
        return None
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _found_by_others() -> ModuleSpec | None:
    # Before Python 3.12 a finder, such as that of an old `six`, may have only `find_module`.
    others = (it for it in sys.meta_path if it is not FINDER and hasattr(it, "find_spec"))
    specs = (finder.find_spec("mooncake", None) for finder in others)
    return next(filter(None, specs), None)


def _standalone_package() -> ModuleSpec | None:
    if not is_serving():
        raise ModuleNotFoundError(
            f"{SWITCH} asks for Mooncake, which is not installed", name="mooncake"
        )
    # Other distributions may put modules into the namespace.
    namespace = _found_by_others()
    folders = [str(_STANDALONE), *(namespace and namespace.submodule_search_locations or ())]
    return importlib.util.spec_from_file_location(
        "mooncake", _STANDALONE / "__init__.py", submodule_search_locations=folders
    )


@functools.cache
def _announce() -> None:
    """Printed, since this is before an application has set up its log."""
    if os.environ.get("MC_LOG_LEVEL", "").strip().upper() in ("WARN", "WARNING", "ERROR"):
        return
    names = "mooncake.store, mooncake.engine and Mooncake's commands"
    if not is_serving():
        line = f"Mooncake serves {names}, as {SWITCH} says"
    elif mooncakes_package():
        line = f"kvferry serves {names}; {SWITCH}=0 switches back to Mooncake"
    else:
        line = f"kvferry serves {names}"
    print(line, file=sys.stderr)
