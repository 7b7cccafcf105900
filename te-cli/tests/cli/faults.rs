//! Routine faults under default settings, which neither lose the cache nor undo a remove.
//!
//! The tests mostly wait, so the variants of each run side by side.

mod cluster;

use std::{fmt::Debug, thread, time::Duration};

use te_testkit::Relay;
use tokio::{runtime::Runtime, time::sleep};

use self::cluster::{Cluster, IN_MEMORY, State};

/// Longer than a guard, after which a silent donor is absent.
const ABSENCE: Duration = Duration::from_secs(3);
/// Longer than `donor_timeout`.
const LONG_ABSENCE: Duration = Duration::from_secs(13);

/// Runs each variant on a thread that has its name, which a panic prints.
fn side_by_side<V: Debug + Send>(
    variants: impl IntoIterator<Item = V>,
    test: impl AsyncFn(V) + Sync,
) {
    thread::scope(|scope| {
        for variant in variants {
            let thread = thread::Builder::new().name(format!("{variant:?}"));
            let run = || Runtime::new().unwrap().block_on(test(variant));
            thread.spawn_scoped(scope, run).unwrap();
        }
    });
}

/// Each fate of the master's state, with the node alone and beside a fellow.
fn states_and_fellows() -> impl Iterator<Item = (State, bool)> {
    State::ALL
        .into_iter()
        .flat_map(|state| [(state, false), (state, true)])
}

#[test]
fn a_key_that_was_removed_from_a_frozen_node_stays_removed_under_the_next_master() {
    side_by_side(states_and_fellows(), async |(state, has_fellow)| {
        let mut cluster = Cluster::start(state).await;
        let node = cluster.node();
        cluster.put(0..20).await;
        let _fellow = has_fellow.then(|| cluster.node());
        let nodes = 1 + u64::from(has_fellow);
        cluster.prepare_state(nodes).await;
        // This waits until the node has heard of a new master's roster, and cannot vouch alone.
        assert!(cluster.remove(u64::MAX).await);

        node.freeze();
        sleep(ABSENCE).await;
        let is_removed = cluster.remove(0).await;
        // A master that reaches no donor cannot know that its own state will last.
        assert!(is_removed || !has_fellow);
        cluster.restart_master();
        node.thaw();

        cluster.await_nodes(nodes).await;
        if is_removed {
            assert_eq!(cluster.hits(0..1).await, 0);
        }
        let others = cluster.hits(1..20).await;
        assert!(others == 19 || state != State::Kept, "{others} are left");
    });
}

#[test]
fn a_disk_that_missed_a_remove_all_brings_nothing_back_under_the_next_master() {
    side_by_side(states_and_fellows(), async |(state, has_fellow)| {
        let mut cluster = Cluster::start(state).await;
        let mut node = cluster.node_with_disk();
        cluster.put(0..200).await;
        assert!(node.terminate().success());
        let _fellow = has_fellow.then(|| cluster.node());
        cluster.prepare_state(has_fellow.into()).await;

        let is_removed = cluster.remove_all().await;
        assert!(is_removed || state == State::Outdated);
        cluster.restart_master();
        let _node = cluster.node_with_disk();

        cluster.await_nodes(1 + u64::from(has_fellow)).await;
        let hits = cluster.hits(0..200).await;
        assert!(hits == 0 || !is_removed, "{hits} are back");
    });
}

#[test]
fn nodes_that_are_cut_off_for_long_keep_every_key() {
    side_by_side([State::Kept, State::Unwritable], async |state| {
        let cluster = Cluster::start(state).await;
        let relay = Relay::to(cluster.master_address());
        let _nodes = [(); 2].map(|()| cluster.node_through(&relay));
        cluster.put(0..100).await;
        cluster.put_pinned_twice(100..200).await;

        relay.cut();
        sleep(LONG_ABSENCE).await;
        assert_eq!(cluster.hits(0..200).await, 0);
        relay.mend();

        cluster.await_nodes(2).await;
        assert_eq!(cluster.hits(0..200).await, 200);
    });
}

#[test]
fn what_reached_a_disk_outlasts_a_kill_of_its_node_and_the_master() {
    side_by_side(["master first", "node first"], async |order| {
        let mut cluster = Cluster::start(State::Kept).await;
        let mut node = cluster.node_with_disk();
        cluster.put(0..400).await;
        let on_disk = cluster.await_on_disk(400 - IN_MEMORY).await;

        cluster.master.kill();
        node.kill();
        if order == "master first" {
            cluster.restart_master();
        }
        let _node = cluster.launch_node_with_disk();
        if order == "node first" {
            sleep(ABSENCE).await;
            cluster.restart_master();
        }

        cluster.await_nodes(1).await;
        let hits = cluster.hits(0..400).await;
        assert!(hits >= on_disk, "{hits} of {on_disk} are left");
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_comes_late_to_a_restarted_cluster_keeps_its_objects() {
    let mut cluster = Cluster::start(State::Kept).await;
    let mut node = cluster.node_with_disk();
    cluster.put(0..200).await;
    let mut fellow = cluster.node();
    for process in [&mut fellow, &mut node, &mut cluster.master] {
        assert!(process.terminate().success());
    }

    cluster.restart_master();
    let _fellow = cluster.node();
    cluster.put(200..201).await;
    sleep(LONG_ABSENCE).await;
    let _node = cluster.node_with_disk();

    cluster.await_nodes(2).await;
    assert_eq!(cluster.hits(0..201).await, 201);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_outwaits_a_late_master_that_waits_for_a_frozen_fellow() {
    let mut cluster = Cluster::start(State::Lost).await;
    let mut node = cluster.node_with_disk();
    cluster.put(0..100).await;
    let fellows = [(); 2].map(|()| cluster.node());

    fellows[0].freeze();
    cluster.master.kill();
    node.kill();
    let mut node = cluster.launch_node_with_disk();
    // Together with the master's wait, longer than a node waits for a master.
    sleep(ABSENCE * 4 / 3).await;
    cluster.restart_master();

    node.wait_for_line("listening on ");
    cluster.await_nodes(2).await;
    assert!(node.terminate().success());
}

#[test]
fn a_master_that_cannot_update_the_roster_that_it_finds_says_what_to_do() {
    let (port, home) = (te_testkit::Port::reserve(), te_testkit::StateHome::create());
    let master = || {
        let mut command = home.command(env!("CARGO_BIN_EXE_kvferry"));
        let port = format!("--rpc_port={}", port.number());
        command.args(["master", "--metrics_port=0", &port]);
        te_testkit::Process::spawn(command)
    };
    let mut first = master();
    first.wait_for_line("listening on ");
    crate::kvferry::serve(&format!("node --capacity=1MiB --master={}", port.address()));
    first.kill();

    home.set_writable(false);
    let mut second = master();
    second.wait_for_line("make its folder writable, or delete it");
    assert!(!second.wait().success());
}
