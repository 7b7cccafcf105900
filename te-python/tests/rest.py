"""A client of the store service, and what both Mooncake's service and ours must do."""

import json
import os
import urllib.error
import urllib.request
from pathlib import Path

from stores import open_store
from support import eventually, free_port

MIB = 1 << 20
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Service:
    """`command`, run as a store service that lends 16 MiB."""

    def __init__(self, spawn, command, master, **variables):
        self.master, self.port = master, free_port()
        settings = {
            "MOONCAKE_MASTER": master,
            "MOONCAKE_GLOBAL_SEGMENT_SIZE": "16mb",
            "MOONCAKE_LOCAL_BUFFER_SIZE": "1mb",
        }
        self.process = spawn(*command, "--port", self.port, **settings | variables)
        eventually(self._answers)

    def _answers(self):
        try:
            return self.ask("GET", "exist/anything")
        except OSError:
            return False

    def ask(self, method, route, body=None, **fields):
        """The status, and the body: parsed if it is JSON."""
        body = json.dumps(fields).encode() if fields else body
        url = f"http://127.0.0.1:{self.port}/api/{route}"
        try:
            reply = _DIRECT.open(urllib.request.Request(url, body, method=method))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers.get_content_type() == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read()


def check_objects(service):
    success, ask = (200, {"status": "success"}), service.ask
    assert ask("PUT", "put", key="a b/é", value="välue") == success
    assert ask("PUT", "put", key="unleased", value="1") == success
    assert ask("DELETE", "remove/unleased") == success
    assert ask("GET", "get/a%20b%2F%C3%A9") == (200, "välue".encode())
    assert ask("GET", "exist/a%20b%2F%C3%A9") == (200, {"exists": True})
    assert open_store(service.master).get("a b/é") == "välue".encode()

    assert ask("GET", "exist/unleased") == (200, {"exists": False})
    assert ask("GET", "get/unleased") == (404, {"error": "Key not found"})
    assert ask("DELETE", "remove/unleased")[0] == 500
    assert ask("PUT", "put", key="no value")[0] == 400
    assert ask("PUT", "put", key="unleased", value="2") == success
    assert ask("DELETE", "remove_all") == (200, {"status": "success removed 1 keys"})


def check_mounts(service):
    ask, store = service.ask, open_store(service.master, staging=32 * MIB)
    large = os.urandom(24 * MIB)

    def has_room():
        stored = store.put("large", large) == 0
        assert not stored or (store.get("large"), store.remove("large", True)) == (large, 0)
        return stored

    assert not has_room()
    status, mounted = ask("POST", "mount", size=32 * MIB)
    assert (status, mounted["allocated_size"]) == (200, 32 * MIB)
    assert has_room()
    assert ask("POST", "unmount", segment_ids=mounted["segment_ids"])[0] == 200
    assert not has_room()

    file = Path(f"/dev/shm/kvferry-test-{os.getpid()}")
    try:
        file.touch()
        os.truncate(file, 32 * MIB)
        status, mounted = ask("POST", "mount_shm", name=file.name, size=32 * MIB)
        assert status == 200 and has_room()
        assert ask("POST", "unmount_shm", segment_ids=mounted["segment_ids"])[0] == 200
        assert ask("POST", "unmount_shm", segment_ids=mounted["segment_ids"])[0] == 500

        status, reply = ask("POST", "reconfigure", mode="decode", path=str(file), size=32 * MIB)
        assert (status, reply["mode"]) == (200, "decode") and has_room()
        assert ask("POST", "reconfigure", mode="prefill")[0] == 200
        assert not has_room()
    finally:
        file.unlink()
    assert ask("POST", "mount", size=0)[0] == 400
    assert ask("POST", "mount_shm", name="../a", size=MIB)[0] == 400
    assert ask("POST", "reconfigure", mode="neither")[0] == 400
