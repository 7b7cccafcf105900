"""`kvferry.store` under Mooncake's name. It is the same module, private helpers and all."""

import sys

import kvferry.store

sys.modules[__name__] = kvferry.store
