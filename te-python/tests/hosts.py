"""Hosts that are network namespaces, on a switch that leads nowhere else.

They share the machine's files and processes. But the socket of the same-host transport belongs to
a network namespace, so bytes between two of them cross their cables, as `Host.traffic` shows.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

IP = shutil.which("ip", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])) or "ip"
IS_ROOT = os.geteuid() == 0


class Namespaces:
    """A network, mounts and a host name, which last until the test ends or its process dies."""

    def __init__(self, spawn, *unshare):
        self._spawn = spawn
        holder = spawn(*unshare, "--net", "--mount", "--uts", "sh", "-c", "echo ready; exec cat")
        holder.expect("ready")
        self.pid = holder.pid
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", f"--target={self.pid}", *user, "--net", "--mount", "--uts", "--wd"]

    def run(self, *command, input=None):
        """Runs a command that must succeed, and returns its output."""
        words = [*self.enter, *map(str, command)]
        done = subprocess.run(words, input=input, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def ip(self, *lines):
        """Runs commands of `ip`, such as "link set eth0 down"."""
        self.run(IP, "-batch", "-", input="\n".join(lines))


class Host(Namespaces):
    """A host with loopback and `eth0`, whose `spawn`, `python` and `kvferry` are the fixtures'."""

    def __init__(self, spawn, switch, name, address):
        super().__init__(spawn, *switch.enter, "unshare")
        self.name, self.address = name, address

    def spawn(self, *command, **variables):
        return self._spawn(*self.enter, *command, **variables)

    def python(self, source, *args, **variables):
        return self.spawn(sys.executable, "-u", "-c", source, *args, **variables)

    def kvferry(self, *args, **variables):
        return self.spawn(sys.executable, "-m", "kvferry", *args, **variables)

    def traffic(self):
        """The bytes that `eth0` has received and sent."""
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2].split()
        return int(counters[0]), int(counters[8])


class Network:
    """A switch. Its hosts are 192.0.2.1, 192.0.2.2 and so on, and have no other route."""

    def __init__(self, spawn, folder):
        self._spawn, self._folder, self._count = spawn, folder, 0
        self._switch = Namespaces(spawn, "unshare", *([] if IS_ROOT else ["--map-root-user"]))
        self._switch.ip("link add switch up type bridge")

    def add(self, name=None, etc_hosts=""):
        """A new host. Its /etc/hosts has `localhost`, and then the lines of `etc_hosts`."""
        self._count += 1
        port = f"port{self._count}"
        name = name or f"host{self._count}"
        host = Host(self._spawn, self._switch, name, f"192.0.2.{self._count}")
        # The index leaves room for a test to put another interface first.
        peer = f"eth0 index 100 netns {host.pid}"
        self._switch.ip(f"link add {port} up master switch type veth peer {peer}")
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")

        table = self._folder / port
        table.write_text(f"127.0.0.1 localhost\n{etc_hosts}\n")
        host.run("sh", "-c", 'hostname "$0" && mount --bind "$1" /etc/hosts', name, table)
        return host
