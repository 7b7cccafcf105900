"""These tests need an environment that has Mooncake's wheel, torch and both of our distributions.

`cargo xtask test python` makes one, and runs them in it.
"""

import socket

import pytest


@pytest.fixture(autouse=True, scope="session")
def isolated():
    """Mooncake listens on every interface."""
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "run these in a network namespace that has only loopback"
