"""`kvferry.store` under Mooncake's name."""

from kvferry.store import *  # noqa: F403
