"""`kvferry.engine` under Mooncake's name."""

from kvferry.engine import *  # noqa: F403
from kvferry_mooncake._modules import mooncakes_own

# These share only a file with Mooncake's transfer engine, so they stay Mooncake's.
_UNRELATED = {
    "CoroRPCInterface",
    "ReceivedData",
    "ReceivedTensor",
    "RpcInterface",
    "SharedSegment",
    "create_rpc_client",
    "create_rpc_server",
}


def __getattr__(name: str) -> object:
    if name in _UNRELATED and (engine := mooncakes_own("engine")):
        return getattr(engine, name)
    raise AttributeError(f"module {__name__!r}, which kvferry serves, has no attribute {name!r}")
