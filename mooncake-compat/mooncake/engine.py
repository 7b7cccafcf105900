"""`kvferry.engine` under Mooncake's name."""

from kvferry.engine import *  # noqa: F403
