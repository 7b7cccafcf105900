"""The programs of one set-up, which log into its folder and end with it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
PATIENCE_SECONDS = 900
LOGS = Path(sys.prefix).parent / "logs"


class Failure(Exception):
    """A set-up cannot go on."""


class Process:
    """A program, with all that it starts."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.log = log
        with log.open("w") as output:
            self._child = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self._child.poll() is not None:
                raise Failure(f"it ended before {what}: see {self.log}")
            if time.monotonic() > deadline:
                raise Failure(f"{PATIENCE_SECONDS} s passed before {what}: see {self.log}")
            time.sleep(0.2)

    def wait_for_port(self, port: int) -> None:
        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        self.wait_until(listens, f"it listened on port {port}")

    def has_loaded(self, library: str) -> bool:
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError, FileNotFoundError):
                is_ours = os.getpgid(int(folder.name)) == self._child.pid
                if is_ours and library in (folder / "maps").read_text():
                    return True
        return False

    def signal(self, number: signal.Signals) -> None:
        os.killpg(self._child.pid, number)

    def wait(self) -> int:
        return self._child.wait(PATIENCE_SECONDS)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.wait()


class Stage:
    """Starts processes, and kills them all when it is closed."""

    def __init__(self, name: str) -> None:
        self.folder = LOGS / name
        self.folder.mkdir(parents=True)
        self._processes: list[Process] = []

    def close(self) -> None:
        for process in self._processes:
            process.kill()

    def start(self, name: str, *command: str, **variables: str) -> Process:
        variables["XDG_STATE_HOME"] = str(self.folder)
        self._processes.append(Process(command, variables, self.folder / f"{name}.log"))
        return self._processes[-1]

    def write(self, name: str, settings: Any) -> str:
        """Saves JSON, which is YAML too, and returns the path."""
        path = self.folder / name
        path.write_text(json.dumps(settings, indent=2))
        return str(path)
