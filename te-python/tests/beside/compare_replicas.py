"""Descriptors, clears, copy and move tasks, and mounts."""

import os
import tempfile
import time

from support import eventually

MIB = 1 << 20
LEASE = 0.5
MASTER_FLAGS = [f"--default_kv_lease_ttl={int(LEASE * 1000)}"]
VALUE = bytes(range(250)) * 4


def lenders(run, count):
    """Stores that lend memory, and the names of their segments."""
    stores = [run.keep(it, global_segment_size=16 * MIB) for it in range(count)]
    return stores, [store.get_hostname() for store in stores]


def put_on(store, key, *segments):
    from mooncake.store import ReplicateConfig

    config = ReplicateConfig()
    config.replica_num, config.preferred_segments = len(segments), list(segments)
    assert store.put(key, VALUE, config) == 0
    return key


def endpoints(store, key):
    copies = store.get_replica_desc(key)
    return {it.get_memory_descriptor().buffer_descriptor.transport_endpoint for it in copies}


def ended(store, task_id):
    from mooncake.store import TaskStatus

    eventually(
        lambda: store.query_task(task_id)[0].status in (TaskStatus.SUCCESS, TaskStatus.FAILED)
    )
    task, code = store.query_task(task_id)
    is_timely = time.time() - 60 < task.created_at_ms_epoch / 1000 <= time.time()
    is_ordered = task.created_at_ms_epoch <= task.last_updated_at_ms_epoch
    return code, task.id == task_id, str(task.type), str(task.status), is_timely, is_ordered


def shape(mounted):
    """The result of a mount, less its random ids."""
    return mounted | {"segment_ids": [type(it).__name__ for it in mounted["segment_ids"]]}


def case_names(run):
    from mooncake import store

    for name in ("ReplicaStatus", "TaskStatus", "TaskType"):
        members = getattr(store, name).__members__.items()
        run.see(name, sorted, [(key, str(it), int(it), it.value) for key, it in members])
    run.see("constants", dict, {it: int(getattr(store, it)) for it in dir(store) if it.isupper()})
    run.see("equal", list, [store.COMPLETE == 3, store.PENDING == store.UNDEFINED])
    empty = store.Descriptor()
    run.see("empty", list, [empty.size, empty.buffer_address, empty.transport_endpoint])


def case_descriptors(run):
    import ctypes

    key = put_on(run.store, run.key(), run.store.get_hostname())
    (copy,) = run.see("copies", run.store.get_replica_desc, key)
    run.see("status", str, copy.status)
    run.see("status is read-only", setattr, copy, "status", copy.status)
    run.see("kind", list, [copy.is_memory_replica(), copy.is_disk_replica()])
    run.see("on disk", copy.get_disk_descriptor)
    buffer = run.see("in memory", copy.get_memory_descriptor).buffer_descriptor
    run.see("buffer", list, [buffer, buffer.transport_endpoint.split(":")[0]])
    run.see("bytes", ctypes.string_at, buffer.buffer_address, buffer.size)
    run.see("batch", run.store.batch_get_replica_desc, [key, run.key("none")])


def case_clear(run):
    (store, other), (here, there) = lenders(run, 2)
    clear = store.batch_replica_clear
    one, two, far = (run.key(it) for it in ("one", "two", "far"))
    put_on(store, one, here), put_on(store, two, here, there), put_on(store, far, there)
    run.see("no copy there", clear, [one], there)
    run.see("no such segment", clear, [one], "nowhere:1")
    run.see("one of two", clear, [two, two, run.key("none"), ""], segment_name=there)
    run.see("all", clear, [one.encode(), one, far])
    run.see("left", lambda: [len(store.get_replica_desc(it)) for it in (one, two, far)])
    run.see("leased", lambda: (store.get(two), clear([two]), clear([two], here)))
    time.sleep(LEASE + 0.1)
    run.see("the last", clear, [two], here)
    run.see("gone", store.is_exist, two)
    for keys in ([], "key", [1], None):
        run.see(f"keys {keys!r}", clear, keys)
    run.see("segment None", clear, [one], None)
    put_on(store, one, here)
    listed = "only those that the caller has put"
    run.differs("another's", other.batch_replica_clear, [one], ours=[one], theirs=[], listed=listed)


def case_tasks(run):
    (store, *_), names = lenders(run, 3)
    places = [endpoints(store, put_on(store, run.key(it), it)).pop() for it in names]
    keys = [put_on(store, run.key(it), names[0]) for it in ("copied", "moved")]
    keys += [put_on(store, run.key(it), *names[:2]) for it in ("copied again", "moved onto")]
    started = [
        store.create_copy_task(keys[0], names[1:]),
        store.create_move_task(key=keys[1], source=names[0], target=names[1]),
        store.create_copy_task(key=keys[2], targets=[names[1]]),
        store.create_move_task(keys[3], names[0], names[1]),
    ]
    for key, (task_id, code) in zip(keys, started, strict=True):
        run.see(key, list, [code, type(task_id).__name__, ended(store, task_id)])
        run.see("places", sorted, map(places.index, endpoints(store, key)))
        run.see("value", store.get, key)


def case_tasks_that_are_refused(run):
    (store, _), (here, there) = lenders(run, 2)
    key, none = put_on(store, run.key(), here), run.key("none")
    for at, targets in enumerate([[], ["no"], [there, "no"], [""], ["127.0.0.1"], there, [1]]):
        run.see(f"copy {at}", store.create_copy_task, key, targets)
    for at, (name, targets) in enumerate(
        [(none, [there]), (none, ["no"]), (none, []), ("", ["no"])]
    ):
        run.see(f"copy of none {at}", store.create_copy_task, name, targets)
    for at, ends in enumerate(
        [(here, here), (there, here), ("no", there), (here, "no"), (here, 1)]
    ):
        run.see(f"move {at}", store.create_move_task, key, *ends)
        run.see(f"move of none {at}", store.create_move_task, none, *ends)
    for task_id in [(0, 0), (1, 2), [1, 2], "id", None]:
        run.see(f"query {task_id}", store.query_task, task_id)
    errors = {"ours": "OverflowError", "theirs": "TypeError", "listed": "`OverflowError`"}
    run.differs("negative id", store.query_task, (-1, 2), **errors)


def case_allocated_mounts(run):
    store = run.keep("mounts")
    for args in [(1,), (16 * MIB + 1, "rdma", "cpu:0"), (1, "", "any"), (0,), (1 << 62,)]:
        mounted = store.allocate_and_mount_segment(*args)
        run.see(f"mount {args}", shape, mounted)
        run.see("the other kind", store.unmount_segment, mounted["segment_ids"])
        run.see("unmount", store.unmount_and_free_segment, mounted["segment_ids"])
        run.see("again", store.unmount_and_free_segment, mounted["segment_ids"])
    for size in ("1", 1.0, None):
        run.see(f"size {size!r}", store.allocate_and_mount_segment, size)
    for args in [(["junk"],), (["1-2"],), ("1-2",), ([1],), ([], 1.5)]:
        run.see(f"unmount {args}", store.unmount_and_free_segment, *args)
    run.see("no disk", store.unmount_local_disk_segment, 60)

    ids = store.allocate_and_mount_segment(size=MIB)["segment_ids"]
    key = put_on(store, run.key(), store.get_hostname())
    run.see("value", run.store.get, key)
    run.see("among others", store.unmount_and_free_segment, ["junk", *ids])
    eventually(lambda: run.store.is_exist(key) == 0)


def case_a_grace_period(run):
    store = run.keep("mounts")
    ids = store.allocate_and_mount_segment(MIB)["segment_ids"]
    key = put_on(store, run.key(), store.get_hostname())
    (first,) = endpoints(store, key)
    run.see("unmount", store.unmount_and_free_segment, ids, grace_period_seconds=2)
    run.see("meanwhile", run.store.get, key)
    listed = "a second unmount"
    run.differs(
        "again", store.unmount_and_free_segment, ids, 2, ours=-1, theirs=-600, listed=listed
    )
    eventually(lambda: first not in endpoints(store, key))
    run.differs("after", run.store.get, key, ours=VALUE, theirs=b"", listed="Mooncake drops them")


def case_file_mounts(run):
    store = run.keep("mounts")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        path = file.name
        file.truncate(2 * MIB)
        good = [(path, MIB), (path, 1000), (path, 0), (path, MIB, MIB), (path.encode(), MIB)]
        bad = [(path, 3 * MIB), (path, MIB, 2 * MIB), (path, MIB, 100), (path + "-none", MIB)]
        for at, args in enumerate([*good, *bad, ("", MIB), ("/dev/shm", MIB), ("/dev/zero", MIB)]):
            mounted = store.mount_segment(*args)
            run.see(f"mount {at}", shape, mounted)
            run.see("the other kind", store.unmount_and_free_segment, mounted["segment_ids"])
            run.see("unmount", store.unmount_segment, mounted["segment_ids"])
        run.see("no path", store.mount_segment, None, MIB)

        def mount(**args):
            mounted = store.mount_segment(path=path, **args)
            store.unmount_segment(mounted["segment_ids"])
            return mounted["ret"]

        ids = store.mount_segment(path, MIB, 0, "tcp", "cpu:0")["segment_ids"]
        key = put_on(store, run.key(), store.get_hostname())
        run.see("value", lambda: (run.store.get(key), VALUE in file.read()))
        run.see("the same range", mount, size=MIB)
        run.differs("overlap", mount, size=2 * MIB, ours=-1, theirs=0, listed="overlaps a mounted")
        run.see("unmount", store.unmount_segment, ids)
        os.chmod(path, 0o666)
        run.differs(
            "open to all", mount, size=MIB, ours=-1, theirs=0, listed="every user may write"
        )


def case_before_setup(run):
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    run.see("allocate", store.allocate_and_mount_segment, MIB)
    run.see("mount", store.mount_segment, "/dev/shm/none", MIB)
    run.see("unmount", store.unmount_segment, [])
    run.see("free", store.unmount_and_free_segment, [])
    run.see("disk", store.unmount_local_disk_segment)
    run.see("clear", store.batch_replica_clear, ["key"])
