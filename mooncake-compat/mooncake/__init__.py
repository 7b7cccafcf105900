"""Mooncake's names for kvferry, so that frameworks and launch scripts run unchanged."""

from importlib.util import find_spec

if find_spec("kvferry") is None:
    raise ImportError(
        "this `mooncake` package only gives other names to kvferry, which is not installed; "
        "run `pip install .` in kvferry's repository"
    )
