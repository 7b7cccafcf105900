"""Prints who serves Mooncake's names in this environment, for `mooncake.rs` to judge."""

import importlib
import importlib.metadata
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import kvferry.engine
import kvferry.store

_COMPAT = "kvferry-mooncake-compat"


def report() -> None:
    compat = _compat()
    served_by, error = _served_by()
    commands = _commands()
    on_path = {name: found for name in commands if (found := shutil.which(name))}
    facts = {
        "served_by": served_by,
        "error": error,
        "compat": compat,
        "distributions": sorted(
            f"{it.name} {it.version}"
            for it in importlib.metadata.distributions()
            if (it.name or "").lower().startswith("mooncake")
        ),
        "missing_commands": [name for name, script in commands.items() if not script.exists()],
        "hidden_commands": {
            name: found
            for name, found in on_path.items()
            if Path(found).resolve() != commands[name]
        },
    }
    json.dump(facts, sys.stdout)


def _compat() -> str:
    if importlib.util.find_spec("kvferry_mooncake") is None:
        return "absent"
    if importlib.import_module("kvferry_mooncake").FINDER not in sys.meta_path:
        return "not_loaded"
    try:
        is_serving = importlib.import_module("kvferry_mooncake._modules").is_serving()
    except ImportError:
        is_serving = False
    return "serving" if is_serving else "switched_off"


def _served_by() -> tuple[str | None, str | None]:
    try:
        store, engine = map(importlib.import_module, ["mooncake.store", "mooncake.engine"])
    except ImportError as error:
        return None, str(error)
    is_ours = store is kvferry.store and engine.TransferEngine is kvferry.engine.TransferEngine
    return "kvferry" if is_ours else "mooncake", None


def _commands() -> dict[str, Path]:
    """Where the installer put each script."""
    return {
        file.name: Path(str(file.locate())).resolve()
        for compat in importlib.metadata.distributions(name=_COMPAT)
        for file in compat.files or ()
        if file.name in compat.entry_points.names
    }


report()
