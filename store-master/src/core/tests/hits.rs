//! The hit rate that the master reports, and its estimates for other sizes.

use store_protocol::limits::MAX_BATCH_KEYS;
use store_protocol::{Blocks, Miss};

use super::servers::{Cluster, Way};
use super::workloads::{agents, chats};
use super::*;

/// What was served, and then what missed for each cause.
fn counts(blocks: Blocks) -> (u64, [u64; 5]) {
    (blocks.served, Miss::ALL.map(|cause| blocks.missed(cause)))
}

fn counted(cluster: &mut Cluster, calls: impl FnOnce(&mut Cluster)) -> (u64, [u64; 5]) {
    let before = cluster.report().total;
    calls(cluster);
    counts(cluster.report().total.since(&before).blocks)
}

#[test]
fn it_is_true_for_each_way_of_calling() {
    for (way, ranks) in [(Way::Plain, 1), (Way::Vllm, 4), (Way::Sglang, 2)] {
        let mut cluster = Cluster::new(no_lease(), &[128; 4]);
        let server = cluster.server(way, &vec!["server:1"; ranks]);
        let truth = server.hit_rate(&mut cluster, &agents(30, 600));
        let reported = cluster.report().total.blocks.hit_rate().unwrap();
        assert!(
            (reported - truth).abs() < 0.02,
            "{reported} for {truth} with {way:?}"
        );
    }
}

#[test]
fn each_miss_has_its_cause() {
    for way in [Way::Plain, Way::Vllm] {
        let mut cluster = Cluster::new(no_lease(), &[10]);
        let (server, client) = (
            cluster.server(way, &["server:1"]),
            cluster.client("", "other:1"),
        );
        let prompt = Vec::from_iter(0..10);
        let serve = |cluster: &mut Cluster| counted(cluster, |it| _ = server.serve(it, &prompt));
        assert_eq!(serve(&mut cluster), (0, [10, 0, 0, 0, 0]));
        assert_eq!(serve(&mut cluster), (10, [0; 5]));

        cluster.fill(client, "other", 3);
        assert_eq!(serve(&mut cluster), (7, [0, 3, 0, 0, 0]));

        let keys = server.all_keys(&[4]).iter().collect();
        cluster.call(client, Call::Remove(Remove { keys, force: true }));
        assert_eq!(serve(&mut cluster), (4, [0, 0, 0, 1, 5]));

        // While the donor is only absent, and once it has been expelled.
        for (donor, wait) in [(0, Duration::ZERO), (1, Duration::from_secs(11))] {
            cluster.kill(donor);
            cluster.join(donor + 1, &format!("next:{donor}"), 10, 0);
            cluster.wait(wait);
            assert_eq!(serve(&mut cluster), (0, [0, 0, 10, 0, 0]));
        }
    }
}

#[test]
fn a_lookup_that_was_cut_into_calls_is_one_request() {
    let mut cluster = Cluster::new(no_lease(), &[100; 4]);
    let asker = cluster.client("", "a:1");
    let keys = numbered("key", 2 * MAX_BATCH_KEYS - 1);
    let (first, second) = keys.split_at(MAX_BATCH_KEYS);
    cluster.put(asker, &first[..4]);
    cluster.put(asker, &["head".into(), second[1].clone()]);

    let counts = counted(&mut cluster, |cluster| {
        cluster.ask(asker, Call::Exists, first);
        cluster.ask(asker, Call::Exists, second);
        for key in first[4..12].chunks(1) {
            let writer = cluster.client("", "b:1");
            cluster.put(writer, key);
        }
    });
    assert_eq!(counts, (0, [8, 0, 0, 0, 1]));
    assert_eq!(cluster.segments_of(&first[..12]).len(), 1);
}

#[test]
fn a_full_count_of_leading_hits_that_misses_ends_its_request() {
    let mut cluster = Cluster::new(no_lease(), &[100; 4]);
    let asker = cluster.client("", "a:1");
    cluster.ask(asker, Call::LeadingHits, &numbered("key", MAX_BATCH_KEYS));
    let next = numbered("next", 8);
    cluster.ask(asker, Call::Exists, &next);
    for key in next.chunks(1) {
        let writer = cluster.client("", "b:1");
        cluster.put(writer, key);
    }
    assert_eq!(cluster.segments_of(&next).len(), 1);
}

#[test]
fn a_store_that_takes_nothing_has_a_hit_rate_of_zero() {
    let mut cluster = Cluster::new(no_lease(), &[10]);
    let server = cluster.server(Way::Sglang, &["server:1"]);
    server.serve(&mut cluster, &[1, 2, 3]);
    cluster.kill(0);
    cluster.wait(Duration::from_secs(11));
    assert_eq!(
        counted(&mut cluster, |it| _ = server.serve(it, &[1, 2, 3, 4])),
        (0, [2, 0, 6, 0, 0])
    );
    assert_eq!(cluster.report().recent.blocks.hit_rate(), Some(0.0));
}

#[test]
fn ranks_that_get_the_same_keys_count_once_and_further_requests_again() {
    let mut cluster = Cluster::new(Config::default(), &[10]);
    let ranks = [0; 4].map(|_| cluster.client("", "server:1"));
    let mut keys = cluster.fill(ranks[0], "key", 5);
    for asking in [&ranks[..1], &ranks] {
        let request = |cluster: &mut Cluster| {
            asking
                .iter()
                .for_each(|&rank| _ = cluster.ask(rank, Call::Exists, &keys));
            for rank in ranks {
                keys.rotate_left(1);
                cluster.get(rank, &keys);
            }
        };
        assert_eq!(counted(&mut cluster, request), (5, [0; 5]));
    }
    cluster.wait(Duration::from_secs(3));
    let unasked =
        |cluster: &mut Cluster| ranks.into_iter().for_each(|it| _ = cluster.get(it, &keys));
    assert_eq!(counted(&mut cluster, unasked), (20, [0; 5]));
}

#[test]
fn a_lookup_that_lists_one_rank_after_another_strands_nothing() {
    let mut cluster = Cluster::new(Config::default(), &[100]);
    let client = cluster.client("red", "server:1");
    let ranks = ["a", "b"].map(|rank| numbered(rank, 10));
    ranks
        .iter()
        .for_each(|keys| _ = cluster.put(client, &keys[..6]));
    cluster.ask(client, Call::Exists, &ranks.concat());
    ranks
        .iter()
        .for_each(|keys| _ = cluster.get(client, &keys[..6]));
    ranks
        .iter()
        .for_each(|keys| _ = cluster.put(client, &keys[6..]));
    assert_eq!(
        counts(cluster.report().tenants[0].blocks),
        (12, [20, 0, 0, 0, 0])
    );
}

#[test]
fn the_estimates_are_close_to_what_stores_of_those_sizes_serve() {
    for prompts in [agents(60, 2000), chats(150, 6000)] {
        let run = |pages: u64| {
            let mut cluster = Cluster::new(no_lease(), &[pages / 2; 2]);
            let rate = cluster
                .server(Way::Plain, &["server:1"])
                .hit_rate(&mut cluster, &prompts);
            (rate, cluster.report().capacity_curve)
        };
        let (_, curve) = run(1000);
        assert_eq!(curve.len(), 4);
        for estimate in curve {
            let (truth, _) = run(estimate.capacity_bytes / PAGE);
            assert!(
                (estimate.hit_rate() - truth).abs() < 0.04,
                "{estimate:?} for {truth}"
            );
        }
    }
}

#[test]
fn an_upsert_and_a_survey_of_many_prompts_strand_nothing() {
    let mut cluster = Cluster::new(no_lease(), &[1000]);
    let (server, client) = (
        cluster.server(Way::Vllm, &["server:1"]),
        cluster.client("", "other:1"),
    );
    let prompts: Vec<Vec<_>> = (0..10).map(|n| (n * 10..).take(10).collect()).collect();
    server.hit_rate(&mut cluster, &prompts);
    let keys = server.all_keys(&prompts.concat());
    let remove = Remove {
        keys: keys[30..40].iter().collect(),
        force: true,
    };
    cluster.call(client, Call::Remove(remove));
    let requests = |cluster: &mut Cluster| {
        cluster.ask(client, Call::Exists, &keys);
        server.hit_rate(cluster, &prompts);
    };
    assert_eq!(counted(&mut cluster, requests), (90, [0, 0, 0, 10, 0]));

    let upsert = put_on(&[&["new".to_owned()], &keys[1..]].concat(), |params| {
        params.replace = true
    });
    assert_eq!(
        counted(&mut cluster, |it| _ = it.put_as(client, upsert)),
        (0, [1, 0, 0, 0, 0])
    );
}

#[test]
fn servers_on_other_hosts_that_get_the_same_keys_each_count() {
    let mut cluster = Cluster::new(Config::default(), &[10]);
    let servers = ["a:1", "b:1", "c:1"].map(|home| cluster.client("", home));
    let keys = cluster.fill(servers[0], "key", 5);
    servers
        .into_iter()
        .for_each(|it| _ = cluster.ask(it, Call::Exists, &keys));
    servers
        .into_iter()
        .for_each(|it| _ = cluster.get(it, &keys));
    assert_eq!(cluster.report().total.blocks.served, 15);
}
