"""The Python end of the extension module's log."""

import logging
import os

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "WARNING": 30, "ERROR": 40}

_logger = logging.getLogger("kvferry")


def apply_environment() -> str | None:
    """Applies MC_LOG_LEVEL, unless the application has set a level. Says why a value is bad."""
    name = os.environ.get("MC_LOG_LEVEL", "").strip()
    if not name:
        return None
    if name.upper() not in _LEVELS:
        return f"MC_LOG_LEVEL must be TRACE, DEBUG, INFO, WARNING or ERROR, not {name!r}"
    if _logger.level != logging.NOTSET:
        return None
    _logger.setLevel(_LEVELS[name.upper()])
    # Where the application has no handler, Python itself shows nothing below WARNING.
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.addFilter(lambda _: not logging.root.handlers and _logger.handlers == [handler])
    _logger.addHandler(handler)
    return None


def deliver(records: list[tuple[int, str]]) -> int:
    """Logs the records, and returns the lowest level that is wanted."""
    for level, message in records:
        _logger.log(level, message)
    return _logger.getEffectiveLevel()
