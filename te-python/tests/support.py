"""Processes, memory and waits for the tests."""

import contextlib
import ctypes
import os
import queue
import random
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

TIMEOUT = 60


class Process:
    """A child to talk to by lines, freeze and kill. Its stdout and stderr are read as one."""

    def __init__(self, command, variables):
        # Scripts may import the modules of this folder.
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        self._child = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.pid = self._child.pid
        self._lines = []
        self._unread = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._child.stdout as lines:
            for line in lines:
                self._lines.append(line)
                self._unread.put(line)
        self._unread.put(None)

    @property
    def output(self):
        return "".join(self._lines)

    def expect(self, words):
        """Waits for a line that holds `words`, and returns what follows them."""
        with contextlib.suppress(queue.Empty):
            while (line := self._unread.get(timeout=TIMEOUT)) is not None:
                if words in line:
                    return line.partition(words)[2].strip()
        raise AssertionError(f"no line with {words!r} in:\n{self.output}")

    def send(self, line=""):
        print(line, file=self._child.stdin, flush=True)

    def signal(self, number):
        self._child.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def wait(self):
        """Waits for the end, and returns the exit status."""
        status = self._child.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        return status

    def kill(self):
        """Ends the process, and any that it has started."""
        if self._child.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()


class Memory:
    """Host memory with an address, from a length or from bytes."""

    def __init__(self, content):
        self.bytes = bytearray(content)
        self.size = len(self.bytes)
        self._pin = (ctypes.c_char * self.size).from_buffer(self.bytes)
        self.addr = ctypes.addressof(self._pin)


def pattern(seed, size):
    return random.Random(seed).randbytes(size)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition):
    """Waits until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value
