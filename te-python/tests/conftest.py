"""Fixtures. The tests run against the installed package, on loopback or in namespaces."""

import os
import sys

import pytest

from hosts import Network
from stores import Cluster, start_master
from support import Process

TIMEOUTS = ("KVFERRY_TIMEOUT", "KVFERRY_EXISTS_TIMEOUT", "KVFERRY_START_TIMEOUT")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    """The settings of whoever runs the tests stay out of them."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    for name in list(os.environ):
        if name.startswith((*TIMEOUTS, "MC_", "MOONCAKE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def spawn():
    """`spawn(program, *args, **variables)` starts a `Process` that ends with the test."""
    processes = []

    def start(*command, **variables):
        processes.append(Process(command, variables))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture
def python(spawn):
    """`python(source, *args, **variables)` runs a script as such a process."""
    return lambda source, *args, **variables: spawn(
        sys.executable, "-u", "-c", source, *args, **variables
    )


@pytest.fixture
def kvferry(spawn):
    """`kvferry(*args, **variables)` runs the command as such a process."""
    return lambda *args, **variables: spawn(sys.executable, "-m", "kvferry", *args, **variables)


@pytest.fixture
def hosts(spawn, tmp_path_factory):
    """`hosts.add()` gives a `Host` on a network of the test's own."""
    return Network(spawn, tmp_path_factory.mktemp("hosts"))


@pytest.fixture
def master(spawn):
    return start_master(spawn).expect("listening on")


@pytest.fixture
def cluster(spawn):
    return Cluster(spawn, "a")


@pytest.fixture
def store(cluster):
    return cluster.store
