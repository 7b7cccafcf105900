"""Moves and stores LLM KV cache. See `kvferry.engine` and `kvferry.store`."""

import atexit

try:
    from kvferry import _native
except ImportError as error:
    if "libibverbs" not in str(error):
        raise
    raise ImportError(
        f"{error}. This build of kvferry needs the system's RDMA library, even for TCP: "
        "install the Debian packages libibverbs1 and ibverbs-providers, or build kvferry with "
        "`pip install --config-settings build-args=--no-default-features`"
    ) from error

__version__: str = _native.__version__

atexit.register(_native.shut_down)
