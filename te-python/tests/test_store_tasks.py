"""Copy and move tasks between donors in processes of their own."""

from concurrent.futures import ThreadPoolExecutor

from kvferry.store import ReplicateConfig, TaskStatus
from stores import Cluster, open_store, start_master, value_of
from support import eventually


def outcome(store, started):
    task_id, code = started
    assert code == 0
    ends = (TaskStatus.SUCCESS, TaskStatus.FAILED)
    eventually(lambda: store.query_task(task_id)[0].status in ends)
    return store.query_task(task_id)[0]


def test_an_object_is_read_whole_while_it_moves_and_outlives_its_first_donor(spawn):
    """Its gets also make it look like a shared prefix, which must not bring its source back."""
    cluster = Cluster(spawn, "a", "b")
    store, (source, target) = cluster.store, cluster.segments.values()

    def move_to_and_fro():
        for turn in range(11):
            ends = (target, source) if turn % 2 else (source, target)
            assert outcome(store, store.create_move_task("a", *ends)).status == TaskStatus.SUCCESS
            # It would take the space that the move has left, if that were free too soon.
            config = ReplicateConfig(preferred_segment=ends[0])
            assert store.put(f"filler-{turn}", value_of("filler"), config) == 0

    with ThreadPoolExecutor() as pool:
        moves, value = pool.submit(move_to_and_fro), value_of("a")
        while not moves.done():
            assert store.get("a") == value
        moves.result()
    assert [it.segment for it in store.get_replica_desc("a")] == [target]
    cluster.donors["a"].kill()
    assert cluster.open().get("a") == value


def test_the_masters_flags_bound_the_tasks(spawn):
    flags = ["--max_total_pending_tasks=1", "--max_total_processing_tasks=1"]
    master = start_master(spawn, 0, *flags, "--max_retry_attempts=1000").expect("listening on")
    store = open_store(master, segment=1 << 20)
    assert store.put("a", value_of("a")) == 0
    small = open_store(master, segment=4096)
    first, _ = store.create_copy_task("a", [small.get_hostname()])
    eventually(lambda: store.query_task(first)[0].status == TaskStatus.PROCESSING)
    second = store.create_copy_task("a", [store.get_hostname()])
    assert store.create_copy_task("a", [store.get_hostname()]) == ((0, 0), -1401)

    small.close()
    assert outcome(store, (first, 0)).message == "the target has left the store"
    assert outcome(store, second).status == TaskStatus.SUCCESS
