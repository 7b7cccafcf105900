"""What the two distributions install, and what the build says when it cannot work."""

import importlib
import importlib.metadata
import shutil
import signal
import sysconfig
import urllib.request
from pathlib import Path

import pytest

import kvferry as package
from support import free_port

SCRIPTS = Path(sysconfig.get_path("scripts"))


@pytest.mark.parametrize("name", ["engine", "store"])
def test_mooncakes_modules_are_kvferrys(name):
    ours, alias = (importlib.import_module(f"{top}.{name}") for top in ("kvferry", "mooncake"))
    assert ours.__all__
    assert all(getattr(alias, public) is getattr(ours, public) for public in ours.__all__)


def test_the_second_distribution_asks_no_index_for_kvferry():
    compat = importlib.metadata.distribution("kvferry-mooncake-compat")
    assert not compat.requires
    assert compat.version == importlib.metadata.version("kvferry") == package.__version__


def test_the_package_is_typed_and_bundles_no_library():
    files = [file.name for file in importlib.metadata.files("kvferry")]
    assert {"py.typed", "_native.pyi"} <= set(files)
    assert [name for name in files if ".so" in name] == ["_native.abi3.so"]


def test_the_command_gives_its_status(spawn):
    version, wrong = spawn(SCRIPTS / "kvferry", "--version"), spawn(SCRIPTS / "kvferry", "--wrong")
    assert (version.wait(), version.output) == (0, f"kvferry {package.__version__}\n")
    assert wrong.wait() == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "command",
    [
        "mooncake_master --rpc_address=127.0.0.1 --rpc_port=0 --metrics_port=0"
        " --enable_http_metadata_server=true"
        " --http_metadata_server_host=127.0.0.1 --http_metadata_server_port={port}",
        "mooncake_http_metadata_server --host 127.0.0.1 --port {port}",
    ],
)
def test_mooncakes_servers_serve_until_a_signal(spawn, command, stop):
    port = free_port()
    program, *args = command.format(port=port).split()
    server = spawn(SCRIPTS / program, *args)
    assert "127.0.0.1" in server.expect("listening on")
    url = f"http://127.0.0.1:{port}/metadata?key=a"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, b"value", method="PUT")).close()
    with direct.open(url) as reply:
        assert reply.read() == b"value"
    server.signal(stop)
    assert server.wait() == 0, server.output
    assert "Traceback" not in server.output


def test_the_bench_starts_its_target_through_python(spawn, tmp_path, monkeypatch):
    (tmp_path / "kvferry.py").write_text("raise SystemExit('this is not the package')")
    monkeypatch.chdir(tmp_path)
    flags = "--protocol=tcp --duration=1 --threads=1 --batch_size=4 --buffer_size=1048576 --verify"
    bench = spawn(
        SCRIPTS / "transfer_engine_bench", "--local_server_name=127.0.0.1", *flags.split()
    )
    assert bench.wait() == 0, bench.output
    assert "Test completed" in bench.output


@pytest.mark.parametrize(
    "build_args, missing",
    [
        ("", "cmake"),
        ("--no-default-features --features etcd", "install libprotobuf-dev protobuf-compiler\n"),
        ("--no-default-features", None),
    ],
)
def test_the_build_names_the_packages_that_it_lacks(python, tmp_path, build_args, missing):
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import build_backend, maturin
maturin.build_wheel = lambda *_: print("building")
build_backend.build_wheel("unused", {"build-args": sys.argv[2]})
"""
    (tmp_path / "pkg-config").symlink_to(shutil.which("pkg-config"))
    backend = Path(__file__).parents[1] / "packaging"
    build = python(script, backend, build_args, PATH=str(tmp_path))
    assert build.wait() == (1 if missing else 0)
    assert (missing or "building") in build.output
    assert "libibverbs-dev" not in build.output
