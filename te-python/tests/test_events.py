"""KV events, as a subscriber on the real libzmq gets them."""

import contextlib
import json
import signal
import socket
import time
import urllib.request

import msgpack
import pytest
import zmq

from kvferry.store import ReplicateConfig
from stores import COMMAND, PAGE, open_store, start_master
from support import TIMEOUT, eventually, free_port

GREETING = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL".ljust(64, b"\0")
HANDSHAKE = GREETING + b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB"


class Master:
    def __init__(self, spawn, *flags, port=0, endpoint="tcp://127.0.0.1:*"):
        self.spawn = spawn
        self.process = start_master(
            spawn,
            port,
            "--default_kv_lease_ttl=0",
            "--enable_kv_events",
            f"--kv_events_bind_endpoint={endpoint}",
            "--kv_events_backend_id=pool",
            *flags,
        )
        self.endpoint = self.process.expect("KV events at")
        self.admin = self.process.expect("admin routes at")
        self.address = self.process.expect("listening on")

    def get(self, route):
        with urllib.request.urlopen(self.admin + route, timeout=TIMEOUT) as reply:
            return reply.read().decode()

    def listed(self):
        return set(self.get("/get_all_keys").splitlines())

    def status(self):
        return json.loads(self.get("/kv_events/status"))

    def add_node(self, *flags):
        node = self.spawn(*COMMAND, "node", "--protocol=tcp", "--master", self.address, *flags)
        node.expect("listening on")
        return node

    def dial(self):
        return socket.create_connection(self.endpoint.removeprefix("tcp://").split(":"), TIMEOUT)

    def restart(self):
        self.process.kill()
        return Master(self.spawn, port=self.address.rpartition(":")[2], endpoint=self.endpoint)


class Router:
    """Keeps the default tenant's keys by the rules that Dynamo has for the sequence."""

    def __init__(self, socket):
        self.socket = socket
        self.keys, self.events = set(), []
        self.sequence, self.resets = None, 0

    def read(self):
        while self.socket.poll(0):
            topic, number, payload = self.socket.recv_multipart()
            _, events, _ = msgpack.unpackb(payload)
            assert (topic, len(number)) == (b"", 8)
            assert len(events) <= 64
            last, self.sequence = self.sequence, int.from_bytes(number, "big")
            if self.sequence == last:
                continue
            if self.sequence - 1 != last:
                self.keys.clear()
                self.resets += 1
            self.events += events
            for event in events:
                if event["tenant_id"] == "default":
                    change = {"stored": self.keys.add, "removed": self.keys.discard}
                    change[event["event_type"]](event.get("object_key"))
        return self

    def reach(self, keys):
        eventually(lambda: self.read().resets and self.keys == set(keys))

    def heard(self, **fields):
        return {it["object_key"] for it in self.events if fields.items() <= it.items()}


@pytest.fixture
def subscribe():
    context, sockets = zmq.Context(), []

    def connect(*masters, **options):
        sockets.append(subscriber := context.socket(zmq.SUB))
        for name, value in options.items():
            setattr(subscriber, name, value)
        subscriber.subscribe(b"")
        for master in masters:
            subscriber.connect(master.endpoint)
        return Router(subscriber)

    yield connect
    context.destroy(linger=0)


def put(store, prefix, count, size=PAGE, **config):
    keys = [f"{prefix}{n}" for n in range(count)]
    for key in keys:
        assert store.put(key, bytes(size), ReplicateConfig(**config)) == 0
    return set(keys)


def test_early_and_late_routers_follow_puts_spills_and_evictions(spawn, subscribe, tmp_path):
    master = Master(spawn)
    master.add_node("--capacity=1MiB", f"--disk-dir={tmp_path}", "--disk-capacity=4MiB")
    store, router = open_store(master.address), subscribe(master)
    router.reach([])

    first = put(store, "a", 8)
    assert store.upsert("a7", b"new") == 0
    router.reach(first)
    assert all(store.get(key) for key in first)
    eventually(lambda: router.read().heard(medium="disk") == first)
    assert not router.heard(event_type="removed")

    second = put(store, "b", 40)
    assert store.remove("b39", force=True) == 0
    eventually(lambda: router.read().keys == master.listed())
    assert 4 < len(router.keys) < 24
    assert router.heard(event_type="removed") == (first | second) - router.keys
    assert router.resets == 1
    subscribe(master).reach(router.keys)


def test_a_router_follows_deaths_of_donors_and_restarts_of_the_master(spawn, subscribe):
    master = Master(spawn)
    doomed = master.add_node("--capacity=8MiB")
    store, router = open_store(master.address), subscribe(master)
    sole = put(store, "sole", 4)
    survivor = master.add_node("--capacity=8MiB")
    twice = put(store, "twice", 4, replica_num=2)
    router.reach(sole | twice)

    doomed.kill()
    router.reach(twice)
    assert (master.listed(), router.heard(event_type="removed")) == (twice, sole)

    master = master.restart()
    eventually(lambda: router.read().resets == 2)
    router.reach(twice)
    assert master.listed() == twice

    master.process.kill()
    survivor.kill()
    master = master.restart()
    router.reach([])

    # The first message of this master has the number of the only one that the last master sent.
    master = master.restart()
    master.add_node("--capacity=8MiB")
    router.reach(put(open_store(master.address), "new", 1))


def test_a_router_follows_a_standby_that_takes_over(spawn, subscribe):
    port = free_port()
    redis = spawn("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
    redis.expect("Ready to accept")
    election = f"redis://127.0.0.1:{port}"
    leader = Master(spawn, f"--election={election}")
    eventually(lambda: leader.get("/role") == "leader")
    standby = Master(spawn, f"--election={election}")
    store, router = open_store(election, segment=16 * PAGE), subscribe(leader, standby)
    before = put(store, "before", 4)
    router.reach(before)
    assert (standby.status()["enabled"], standby.status()["subscribers"]) == (True, 0)

    leader.process.signal(signal.SIGTERM)
    eventually(lambda: standby.get("/role") == "leader")
    eventually(lambda: standby.listed() == before)
    assert store.remove("before0", force=True) == 0
    router.reach(before - {"before0"})
    assert (router.keys, router.resets) == (standby.listed(), 2)
    store.close(hand_over_timeout=0)


def test_a_router_that_reads_nothing_holds_up_no_call_and_ends_with_the_true_set(spawn, subscribe):
    master = Master(spawn, "--kv_events_queue_capacity=200")
    master.add_node("--capacity=256KiB")
    store = open_store(master.address)
    asleep, awake = subscribe(master, rcvhwm=1, rcvbuf=4096), subscribe(master)
    asleep.reach([])
    awake.reach([])

    # Several times what the sockets hold. A call that waited for this router would time out.
    for batch in range(25):
        keys = [f"{batch}-{n}".ljust(16000, ".") for n in range(25)]
        assert store.put_batch(keys, [bytes(4096)] * 25) == 0
        eventually(lambda: awake.read().keys == master.listed())
    assert master.status()["dropped_events"] == 0

    asleep.reach(awake.keys)
    assert (asleep.resets, awake.resets) == (2, 1)
    assert master.status()["dropped_events"] > 200


def test_events_have_mooncake_s_fields_and_only_text_in_them(spawn, subscribe):
    master = Master(spawn)
    master.add_node("--capacity=8MiB")
    store, router = open_store(master.address, tenant_id="red"), subscribe(master)
    router.reach([])
    key = "0xfffffffffffffffe"
    assert store.put(b"\xff is no text", b"v") == 0
    assert store.put(key, b"v", ReplicateConfig(group_ids=["g"])) == 0
    assert store.remove(key, force=True) == 0
    assert store.put("+7", b"v") == 0
    eventually(lambda: len(router.read().events) == 3)

    stored, removed, other = router.events
    for event in (stored, removed):
        assert event.pop("timestamp") / 1000 == pytest.approx(time.time(), abs=TIMEOUT)
    common = {
        **dict.fromkeys(["model_name", "block_size", "additional_salt", "lora_name", "dp_rank"]),
        **{"object_key": key, "tenant_id": "red", "backend_id": "pool", "group_id": "g"},
        **{"medium": "cpu", "seq_hashes": [2**64 - 2], "block_hashes": [-2]},
    }
    assert stored == {
        **common,
        **{"event_id": 1, "event_type": "stored", "type": "BlockStored", "base_block_idx": 0},
        **dict.fromkeys(["parent_hash", "token_ids", "parent_block_hash"]),
    }
    assert removed == {
        **common,
        **{"event_id": 2, "event_type": "removed", "type": "BlockRemoved", "base_block_idx": None},
    }
    assert (other["seq_hashes"], other["group_id"]) == ([], None)
    counts = {"subscribers": 1, "published_events": 3, "skipped_unparsed_keys": 1}
    eventually(lambda: counts.items() <= master.status().items())


def test_flags_choose_the_fields(spawn, subscribe):
    given = dict(model_name="m", block_size=16, additional_salt="s", lora_name="l", dp_rank=3)
    flags = [f"--kv_events_{name}={value}" for name, value in given.items()]
    off = ("--kv_events_emit_object_key=false", "--nokv_events_emit_legacy_compat")
    master = Master(spawn, *flags, *off, "--kv_events_tenant_id=default")
    master.add_node("--capacity=8MiB")
    assert open_store(master.address).put_batch(["words", "42"], [b"v", b"v"]) == 0

    router = subscribe(master)
    (event,) = eventually(lambda: router.read().events)
    assert (given | {"seq_hashes": [42]}).items() <= event.items()
    assert not {"object_key", "type", "block_hashes", "parent_block_hash"} & event.keys()
    assert "no effect" not in master.process.output


def test_pings_are_answered_and_a_new_subscription_starts_over(spawn, subscribe):
    master = Master(spawn)
    master.add_node("--capacity=8MiB")
    store, router = open_store(master.address), subscribe(master)
    router.reach(put(store, "a", 1))
    router.socket.unsubscribe(b"")
    assert store.remove("a0", force=True) == 0
    router.socket.subscribe(b"")
    eventually(lambda: router.read().resets == 2)
    assert router.keys == set()

    with master.dial() as peer:
        peer.sendall(HANDSHAKE + b"\x04\x09\x04PING\0\0hi")
        peer.sendall(b"\xff")
        assert peer.makefile("rb").read().endswith(b"PUB\x04\x07\x04PONGhi")
    assert master.process.expect("hung up on a subscriber").count("malformed") == 1


def test_subscribers_that_ask_for_every_key_again_and_again_hold_up_no_call(spawn):
    master = Master(spawn)
    master.add_node("--capacity=16MiB")
    store = open_store(master.address)
    assert store.put_batch([f"k{n}" for n in range(3000)], [b"v"] * 3000) == 0
    subscription, cancellation = b"\0\1\1", b"\0\1\0"
    with contextlib.ExitStack() as stack:
        for peer in [stack.enter_context(master.dial()) for _ in range(256)]:
            peer.sendall(HANDSHAKE + (subscription * 7 + cancellation) * 500)
        eventually(lambda: master.status()["published_events"])
        assert [store.get_size("k0") for _ in range(10)] == [1] * 10


def test_a_subscriber_past_the_limit_is_closed_until_another_leaves(spawn, subscribe):
    master = Master(spawn)
    with contextlib.ExitStack() as peers:
        greetings = [peers.enter_context(master.dial()).recv(1) for _ in range(257)]
        assert greetings == [b"\xff"] * 256 + [b""]
    subscribe(master).reach([])
    eventually(lambda: master.status()["subscribers"] == 1)


ENABLED = "--enable_kv_events --kv_events_backend_id=pool --kv_events_bind_endpoint="


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--enable_kv_events", "needs --kv_events_bind_endpoint"),
        (ENABLED + "ipc://events", "must be tcp://HOST:PORT"),
        (ENABLED + "tcp://127.0.0.1:* --kv_events_tenant_id=red", "leave out"),
    ],
)
def test_flags_that_cannot_work_are_refused(spawn, flags, advice):
    master = start_master(spawn, 0, *flags.split())
    assert master.wait() != 0
    assert advice in master.output


def test_beside_a_secret_keys_are_published_only_on_request(spawn, subscribe, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "sixteen bytes or more")
    refused = start_master(spawn, 0, *(ENABLED + "tcp://127.0.0.1:*").split())
    assert refused.wait() != 0
    assert "--kv_events_public" in refused.output

    master = Master(spawn, "--kv_events_public")
    subscribe(master).reach([])
    assert master.status()["enabled"]


def test_the_status_says_when_events_are_off(spawn):
    admin = start_master(spawn).expect("admin routes at")
    with urllib.request.urlopen(f"{admin}/kv_events/status", timeout=TIMEOUT) as reply:
        assert json.load(reply)["enabled"] is False
