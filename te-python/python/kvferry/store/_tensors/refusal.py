"""Bad input, which the store's calls answer with a code or None rather than an exception."""

import contextlib
import logging
from collections.abc import Iterator, Sized

INVALID_PARAMS = -600

logger = logging.getLogger("kvferry")


class Refusal(ValueError):
    """Says what is wrong with an argument, or with a stored value."""


@contextlib.contextmanager
def refusing(subject: object) -> Iterator[None]:
    """Logs a `Refusal` that concerns a key or a batch, and goes on after the block."""
    try:
        yield
    except Refusal as reason:
        logger.error("a tensor call fails for %.200r: %s", subject, reason)


def check_counts(keys: Sized, *lists: Sized | None) -> None:
    for items in lists:
        if items is not None and len(items) != len(keys):
            raise Refusal(f"there are {len(keys)} keys, but a list beside them has {len(items)}")
