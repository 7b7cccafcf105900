"""Moves and stores LLM KV cache. See `kvferry.engine` and `kvferry.store`."""

import atexit

from kvferry import _native

__version__: str = _native.__version__

atexit.register(_native.shut_down)
