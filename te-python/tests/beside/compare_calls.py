"""Ranged gets, put sessions, pools, a put's settings, and the smaller calls on addresses."""

import inspect
import re

from support import Memory

MIB = 1 << 20
DIGITS = b"0123456789"


def module():
    import mooncake.store

    return mooncake.store


def config(**fields):
    made = module().ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def registered(store, content, size=None):
    memory = Memory(content)
    assert store.register_buffer(memory.addr, size or memory.size) == 0
    return memory


def assign(name, value):
    return getattr(config(**{name: value}), name)


def case_ranged_gets(run):
    store, a, b, missing = run.open(), run.key("a"), run.key("b"), run.key("missing")
    store.put_batch([a, b], [DIGITS, b"abcdefghij"])
    one, two = registered(store, b"_" * 40, 32), registered(store, b"_" * 8)

    def see(label, *lists):
        run.see(label, store.get_into_ranges, *lists)
        run.see(label + ", bytes", lambda: [one.bytes, two.bytes])

    def see_key(label, addr, key, dsts, srcs, sizes):
        see(label, [addr], [[key]], [[dsts]], [[srcs]], [[sizes]])

    see(
        "keys that repeat",
        [one.addr, two.addr],
        [[a, b, a], [b]],
        [[[0, 4], [8], [12]], [[1]]],
        [[[1, 8], [0], [5]], [[7]]],
        [[[2, 2], [3], [1]], [[3]]],
    )
    see_key("the buffer's end", one.addr + 8, b, [22, 23, 2**64 - 1], [1] * 3, [2] * 3)
    see_key("the value's end", one.addr, a, [16, 18, 20], [8, 9, 2**64 - 1], [2] * 3)
    see_key("no bytes", one.addr, a, [0, 0, 0, 32, 33], [0, 10, 11, 0, 0], [0] * 5)
    see_key("missing", one.addr, missing, [0, 0], [0, 0], [1, 0])
    see_key("no ranges", one.addr, missing, [], [], [])
    see_key("not registered", one.addr + 32, a, [0], [0], [1])
    see_key("null", 0, a, [0], [0], [1])
    see_key("a float", one.addr, a, [0.5], [0], [1])
    see("nothing", [], [], [], [], [])
    see("no keys", [one.addr], [[]], [[]], [[]], [[]])
    see("text for keys", [one.addr], [a], [[[0]]], [[[0]]], [[[1]]])

    both = [one.addr, two.addr]
    see("no lists", both[:1], [], [], [], [])
    see("no buffers", [], [[a]], [[[0]]], [[[0]]], [[[1]]])
    see("a buffer too many", both, [[a]], [[[0, 1]]], [[[0, 1]]], [[[1, 1]]])
    see("a key too many", both[:1], [[a, b]], [[[0, 1]]], [[[0, 1]]], [[[1, 1]]])
    see("a key too few", both, [[a], [a]], *[[[[1, 1], [2]], [[1]]]] * 3)
    see("an offset too many", both[:1], [[a, b]], [[[0, 1], [3]]], *[[[[1], [1]]]] * 2)

    for label, dst, key, ours, theirs, listed in [
        ("negative", -1, a, "OverflowError", "TypeError", "a negative address or size"),
        ("no key", 0, "", [[[-600]]], [[[-704]]], "and so does an empty key"),
        ("two faults", 99, missing, [[[-600]]], [[[-704]]], "outside its buffer gives -600 even"),
    ]:
        lists = [one.addr], [[key]], [[[dst]]], [[[0]]], [[[1]]]
        run.differs(label, store.get_into_ranges, *lists, ours=ours, theirs=theirs, listed=listed)


def case_a_put_with_metadata(run):
    store, memory = run.open(), Memory(DIGITS)
    put, head, body = store.put_from_with_metadata, memory.addr + 8, memory.addr
    for name, size, head_size in [("both", 4, 2), ("both", 1, 1), ("no metadata", 4, 0)]:
        run.see(name, put, run.key(name), body, head, size, head_size)
        run.see(name + ", value", store.get, run.key(name))
    run.see("no copies", lambda: put(run.key(), body, head, 1, 1, config(replica_num=0)) != 0)
    listed = "`put_from_with_metadata` stores metadata alone"
    run.see("no data", put, run.key("head"), body, head, 0, 2)
    run.differs("its value", store.get, run.key("head"), ours=b"89", theirs=b"", listed=listed)
    run.differs("empty", put, run.key(), body, head, 0, 0, ours=-600, theirs=0, listed=listed)
    run.differs("no key", put, "", body, head, 1, 1, ours=-600, theirs=600, listed=listed)


def case_put_sessions(run):
    store, memory = run.open(), Memory(DIGITS)
    start, write = store.batch_put_session_start, store.batch_put_from_multi_buffer_ranges
    end, revoke, at = store.batch_put_session_end, store.batch_put_session_revoke, memory.addr
    a, b, old, none = map(run.key, ["a", "b", "old", "none"])
    store.put(old, b"x")

    run.see("start", start, [a, old, "", none, b, b], [8, 8, 8, 0, 4, 4])
    run.see("start again", start, [a], [8])
    run.see("a size too few", start, [none, old], [8])
    for name, bad in [("group_ids", ["x", "y"]), ("replica_num", 0), ("soft_pin_ttl_ms", 1)]:
        run.see(f"bad {name}", start, [none], [8], config(**{name: bad}))
    run.see("nothing", lambda: [start([], []), write([], [], [], []), end([]), revoke([])])

    run.see("write", write, [a, old, none], [[at, at + 5]] * 3, [[2, 4]] * 3, [[6, 0]] * 3)
    run.see("a key twice", write, [a, a], [[at + 3], [at + 9]], [[1], [1]], [[4], [5]])
    run.see("past the end", write, [a, b], [[at], [at]], [[4], [4]], [[5], [0]])
    run.see("no bytes", write, [a, a], [[at], [at]], [[0], [0]], [[8], [9]])
    run.see("null", write, [a], [[0]], [[1]], [[0]])
    run.see("an address too many", write, [a, b], [[at, at], [at]], [[1], [1]], [[0], [0]])
    run.see("a key too many", write, [a, b], [[at]], [[1]], [[0]])
    memory.bytes[:] = bytes(10)
    run.see("not there yet", store.batch_is_exist, [a, b])

    run.see("end", end, [a, a, old, none])
    run.see("revoke", revoke, [b, b, a, none])
    run.see("ended", lambda: [end([a, b]), write([a], [[at]], [[1]], [[0]])])
    run.see("values", run.open().get_batch, [a, b, old])


def case_a_put_session_reserves_nothing(run):
    store, key, listed = run.open(), run.key(), "A put session reserves nothing"
    start, other = store.batch_put_session_start, run.open()
    run.see("start", start, [key], [8])
    run.differs("its size", other.get_size, key, ours=-704, theirs=-703, listed=listed)
    rival = other.batch_put_session_start
    run.differs("a rival", rival, [key], [8], ours=[0], theirs=[-705], listed=listed)
    run.differs("huge", start, [run.key("huge")], [1 << 30], ours=[0], theirs=[-200], listed=listed)
    write, listed = store.batch_put_from_multi_buffer_ranges, "a write of no ranges gives 0"
    run.differs("no ranges", write, [key], [[]], [[]], [[]], ours=[0], theirs=[-702], listed=listed)
    run.see("end", store.batch_put_session_end, [key])
    listed = "What was not written reads as zeros"
    run.differs("gaps", store.get, key, ours=bytes(8), theirs=..., listed=listed)


def case_the_fields_of_a_config(run):
    names = [name for name in dir(config()) if not name.startswith("_")]
    run.see("defaults", lambda: {name: getattr(config(), name) for name in names})
    for name in [*names, "with_soft_pin"]:
        for value in [None, 2, -1, 1.5, "text", ("a", "b"), [1], module().TENSOR]:
            if value is not module().TENSOR or name in ("data_type", "soft_pin_action"):
                run.see(f"{name} = {value!r}", assign, name, value)
    for name, kind in module().ObjectDataType.__members__.items():
        run.see(name, lambda name=name, kind=kind: [getattr(module(), name) == kind, int(kind)])


def case_the_settings_of_a_put(run):
    store, actions = run.store, module().SoftPinAction
    for nth, fields in enumerate(
        [
            {"soft_pin_ttl_ms": 5},
            {"soft_pin_ttl_ms": 5, "soft_pin_action": actions.DISABLE},
            {"soft_pin_ttl_ms": 0, "soft_pin_action": actions.ENABLE},
            {"soft_pin_ttl_ms": 10**12, "soft_pin_action": actions.ENABLE},
            {"nof_replica_num": 1},
            {"preferred_nof_segments": ["unknown"]},
        ]
    ):
        run.see(str(nth), store.put, run.key(nth), b"x", config(**fields))
        run.see(f"{nth}, stored", store.is_exist, run.key(nth))

    memory, near = Memory(DIGITS), config(prefer_alloc_in_same_node=True)
    run.see("near", store.batch_put_from_multi_buffers, [run.key()], [[memory.addr]], [[4]], near)
    for label, how, ours, theirs, listed in [
        ("near, bytes", near, 0, -600, "`prefer_alloc_in_same_node` works in every put"),
        ("dfs", config(dfs_replica_num=1), -600, -1601, "`dfs_replica_num` gives -600"),
        ("no config", None, 0, "TypeError", "a config of `None`"),
    ]:
        put = store.put, run.key(label), b"x", how
        run.differs(label, *put, ours=ours, theirs=theirs, listed=listed)


def case_making_a_pool(run):
    store, pool = run.open(local_buffer_size=MIB), module().BufferPool
    for label, bad in [
        ("None", None),
        ("an object", object()),
        ("not set up", module().MooncakeDistributedStore()),
        ("no local buffer", run.open(local_buffer_size=0)),
    ]:
        run.see(label, pool, bad)
    for name, values in [("alignment", [0, 4, 8, 24]), ("min_size_class", [0, 1, -1, "1"])]:
        for value in values:
            run.see(f"{name} = {value}", pool, store, **{name: value})
    run.see("negative", pool, store, -1)
    run.see("prewarmed", pool, store, prewarm_size=1 << 30, prewarm_count=3)
    for max_bytes, most in [(0, 2 * MIB), (100, MIB), (3 * MIB, 3 * MIB)]:
        for size in (most, most + 1):
            run.see(f"{size} of {max_bytes}", pool(store, max_bytes).acquire, size, False)
    for name in ("BufferPool", "BufferLease", "BufferLeaseView"):
        run.see(name, lambda it=name: getattr(module(), "Registered" + it) is getattr(module(), it))


def case_a_pool_that_runs_out(run):
    store = run.open(local_buffer_size=MIB)
    pool = module().BufferPool(store, alignment=1 << 16)
    for bad in (-1, 1.5, 2**64 - 1):
        run.see(f"{bad} bytes", pool.acquire, bad)
    run.see("a negative timeout", pool.acquire, 1, timeout=-1)
    wrong, listed = (pool.acquire, 1, True, "1"), "A timeout or a limit of the wrong type"
    run.differs(
        "text for a timeout", *wrong, ours="TypeError", theirs="RuntimeError", listed=listed
    )
    leases = [pool.acquire(MIB), pool.buffer(size=MIB, block=False)]
    run.see("aligned", lambda: [leases[0].ptr % 64, leases[1].ptr % (1 << 16)])
    run.see("at once", pool.acquire, 1, block=False)
    run.see("in time", pool.acquire, 1, timeout=0.01)
    put, listed = (store.put, run.key(), b"x"), "A pool has its own memory"
    run.differs("a put meanwhile", *put, ours=0, theirs=-600, listed=listed)
    run.see("close", pool.close)
    leases.clear()
    run.see("close when free", lambda: [pool.close(), pool.close(), pool.prewarm(1, 1)])
    run.see("closed", pool.acquire, 1)

    for settings in ({"block_on_exhaustion": False}, {"default_timeout": 0.01}):
        single = module().BufferPool(store, max_regions=1, **settings)
        with single.acquire(0) as lease:
            run.see("empty", lambda lease=lease: [lease.size, len(lease.buffer)])
            run.see(f"a second with {settings}", single.acquire, 1)
        run.see("after it", single.acquire, 1)


def case_a_lease(run):
    store, key = run.open(), run.key()
    lease = module().BufferPool(store).acquire(10)
    view = lease.buffer
    view[:] = DIGITS
    run.see("the view", lambda: [view.obj, view.format, view.readonly, view.shape, view.obj.buffer])
    run.see("registered already", store.register_buffer, lease.ptr, 10)
    run.see("put", store.put_from, key, lease.ptr, 10)
    run.see("get", store.get_into_ranges, [lease.ptr], [[key]], [[[0]]], [[[7]]], [[[3]]])
    part = view[:5]
    view.release()
    run.see("release under a slice", lease.release)
    run.see("its bytes", bytes, part)
    part.release()
    run.see("release", lambda: [lease.release(), lease.release()])
    for name in ("size", "ptr", "buffer"):
        run.see(f"{name} afterwards", getattr, lease, name)


def case_the_smaller_calls(run):
    store, unset = run.open(), module().MooncakeDistributedStore()
    run.see("init_all", store.init_all, "tcp", "", MIB)
    run.see("disk reads", lambda: [it.get_offload_rpc_read_count() for it in (store, unset)])
    run.see("no memory", store.alloc_from_mem_pool, 0)
    allocates, listed = lambda: store.alloc_from_mem_pool(8) > 0, "give memory in any store"
    run.differs("memory", allocates, ours=True, theirs=False, listed=listed)


def case_the_calls_take_the_same_keywords(run):
    def keywords(call):
        if run.is_ours:
            named = inspect.signature(call).parameters.values()
            return [
                it.name for it in named if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)
            ]
        return re.findall(r"[ (](?!self|arg\d)(\w+): ", call.__doc__.splitlines()[0])

    kinds = r"(batch_)?(put|upsert|get|is_exist|remove|register|unregister|alloc_from|init|setup_)"
    for name in dir(run.store):
        if re.match(kinds, name) and not re.search("tensor|replica|total_qp|async", name):
            run.see(name, keywords, getattr(run.store, name))
