"""The import hook, where Mooncake is not installed. `beside` has the tests where it is."""

import os
import sys
import urllib.request

import pytest
from mooncake.http_metadata_server import KVBootstrapServer, KVPoll

from names import SCRIPTS, doctor
from support import free_port


def test_an_interpreter_that_does_not_ask_for_mooncake_loads_only_the_hook(python):
    script = "import sys; print('loaded', [it for it in sys.modules if 'kvferry' in it])"
    assert python(script).expect("loaded") == "['kvferry_mooncake']"


def test_one_line_says_who_serves(python):
    importer = python("import mooncake.store, mooncake.engine")
    assert importer.wait() == 0
    assert importer.output.startswith("kvferry serves mooncake.store")
    assert importer.output.count("\n") == 1


@pytest.mark.parametrize(
    "value, words", [(" Off", "Mooncake, which is not installed"), ("2", "must be 0 or 1")]
)
def test_a_switch_that_cannot_be_followed_is_an_error(python, value, words):
    python("import mooncake.store", KVFERRY_SERVE_MOONCAKE=value).expect(words)


def test_the_folder_that_mooncake_leaves_behind_hides_nothing(python, tmp_path):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/addition.py").write_text("NAME = 'still here'")
    script = """
import mooncake.addition, mooncake.mooncake_config, mooncake.store
print(mooncake.addition.NAME, mooncake.store.__name__)
"""
    assert python(script, PYTHONPATH=str(tmp_path)).expect("still here") == "kvferry.store"


def test_a_finder_of_the_old_kind_is_passed_over(python):
    script = """
import sys, types
sys.meta_path.append(types.SimpleNamespace(find_module=lambda *_: None))
import mooncake.store
print("served by", mooncake.store.__name__)
"""
    assert python(script).expect("served by") == "kvferry.store"


def test_the_metadata_server_runs_inside_a_program():
    server = KVBootstrapServer(port=free_port(), host="127.0.0.1")
    thread = server.run()
    url = f"http://127.0.0.1:{server.port}/metadata?key=a"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, b"value", method="PUT")) as reply:
        assert (reply.status, server.poll()) == (200, KVPoll.Success)

    second = KVBootstrapServer(port=server.port, host="127.0.0.1")
    second.run()
    assert second.poll() == KVPoll.Failed
    for it in (server, second):
        it.close()
    thread.join()
    assert server.poll() == KVPoll.Failed


def test_the_doctor_names_a_command_that_is_hidden_on_the_path(tmp_path):
    status, names, findings = doctor()
    assert (status, names["served_by"], names["distributions"]) == (0, "kvferry", [])
    assert "mooncake" not in findings.lower()

    (tmp_path / "mooncake_master").symlink_to(sys.executable)
    _, _, findings = doctor(PATH=os.pathsep.join([str(tmp_path), SCRIPTS]))
    assert f"`mooncake_master` runs {tmp_path}/mooncake_master" in findings


def test_the_doctor_notices_that_the_hook_does_not_run(tmp_path):
    undo = "import sys, kvferry_mooncake; sys.meta_path.remove(kvferry_mooncake.FINDER)"
    (tmp_path / "sitecustomize.py").write_text(undo)
    status, names, findings = doctor(PYTHONPATH=str(tmp_path))
    assert (status, names["served_by"]) == (5, None)
    assert "does not run its import hook" in findings
