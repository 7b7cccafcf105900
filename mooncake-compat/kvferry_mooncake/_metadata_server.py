"""The classes of `mooncake.http_metadata_server`, where Mooncake is not installed."""

import enum
import os
import subprocess
import sys
import threading

_STOP_SECONDS = 10


class KVPoll(enum.Enum):
    Failed = 0
    Bootstrapping = 1
    WaitingForInput = 2
    Transferring = 3
    Success = 4


class KVBootstrapServer:
    """Runs `mooncake_http_metadata_server` in a child, which ends when this process does."""

    def __init__(self, port: int, host: str = "0.0.0.0") -> None:
        self.port, self.host = port, host
        self._child: subprocess.Popen[bytes] | None = None

    def run(self) -> threading.Thread:
        """Returns once the server listens or has failed, with a thread that lasts as long."""
        command = [sys.executable, "-m", "mooncake.http_metadata_server"]
        child = self._child = subprocess.Popen(
            [*command, f"--host={self.host}", f"--port={self.port}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # It then says on its output when it is ready, and stops at the end of its input.
            env={**os.environ, "KVFERRY_CHILD": "1"},
        )
        assert child.stdout
        if not child.stdout.readline():
            child.wait()
        thread = threading.Thread(target=child.wait, daemon=True)
        thread.start()
        return thread

    def poll(self) -> KVPoll:
        return KVPoll.Success if self._child and self._child.poll() is None else KVPoll.Failed

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.terminate()
            child.communicate(timeout=_STOP_SECONDS)
