//! Where prompts go, and what a call evicts.

use proptest::prelude::*;

use super::servers::{Cluster, Prompt, Server, Way};
use super::workloads::agents;
use super::*;

fn prompts(count: u64, blocks: u64) -> Vec<Prompt> {
    (0..count)
        .map(|n| (n * blocks..(n + 1) * blocks).collect())
        .collect()
}

fn preferring(keys: &[String], segment: &str) -> PutStart {
    put_on(keys, |params| params.prefer = vec![segment.into()])
}

/// The share of the blocks that lie in a usable prefix.
fn usable_share(cluster: &mut Cluster, server: &Server, prompts: &[Prompt]) -> f64 {
    let usable: usize = prompts.iter().map(|it| server.usable(cluster, it)).sum();
    usable as f64 / prompts.iter().map(Vec::len).sum::<usize>() as f64
}

#[test]
fn a_second_copy_on_a_small_donor_evicts_one_object_there() {
    let mut cluster = Cluster::new(Config::default(), &[1024]);
    let client = cluster.client("", "server:1");
    let mut keys = cluster.fill(client, "old", 1000);
    cluster.join(1, "small:1", 64, 0);
    keys.extend(cluster.fill(client, "new", 88));
    assert_eq!(cluster.count(&keys), 1088);

    assert_eq!(cluster.put_as(client, twice(&["both"])), [Status::Done]);
    assert_eq!(
        (
            cluster.count(&keys),
            cluster.segments_of(&["both".into()]).len()
        ),
        (1086, 2)
    );
}

#[test]
fn a_donor_that_is_away_loses_nothing_to_puts_elsewhere() {
    let mut cluster = Cluster::new(Config::default(), &[512]);
    let client = cluster.client("", "server:1");
    cluster.fill(client, "first", 512);
    cluster.join(1, "second:1", 512, 0);
    cluster.fill(client, "second", 512);
    cluster.kill(0);
    cluster.wait(Duration::from_secs(6));
    cluster.fill(client, "meanwhile", 2);
    let usage = cluster.core.usage();
    assert_eq!((usage.objects, usage.evictions), (1024, 2));
}

#[test]
fn gets_from_a_small_donors_disk_evict_nothing_elsewhere() {
    let mut cluster = Cluster::new(Config::default(), &[1024]);
    let client = cluster.client("", "server:1");
    let mut keys = cluster.fill(client, "warm", 1024);
    cluster.join(1, "small:1", 64, 1024);
    let cold = numbered("cold", 177);
    cluster.put_as(client, preferring(&cold, "small:1"));
    assert_eq!(cluster.get(client, &cold[..100]), 100);
    keys.extend(cold);
    assert_eq!(cluster.count(&keys), 1201);
}

#[test]
fn an_empty_donor_among_full_ones_fills_soon_and_is_no_hot_spot() {
    for (host, blocks) in [("host3:1", 1), ("host3:1", 8), ("host0:2", 1)] {
        let mut cluster = Cluster::new(Config::default(), &[256 * blocks; 3]);
        let client = cluster.client("", "server:1");
        cluster.put(client, &numbered("old", 768 * blocks as usize));
        cluster.join(3, host, 256 * blocks, 0);
        let keys = numbered("new", 200 * blocks as usize);
        keys.chunks(blocks as usize)
            .for_each(|it| _ = cluster.put(client, it));
        let is_there = |it: &&[String]| cluster.segments_of(it) == [host.to_owned()].into();
        let taken = keys.chunks(blocks as usize).filter(is_there).count();
        assert!((100..=150).contains(&taken), "{taken}");
    }
}

#[test]
fn losing_one_donor_of_eight_leaves_most_prompts_whole() {
    let ways = [
        (Way::Plain, 1),
        (Way::Vllm, 4),
        (Way::Sglang, 1),
        (Way::Sglang, 4),
    ];
    for ((way, ranks), is_full) in ways.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut cluster = Cluster::new(Config::default(), &[1280; 8]);
        let server = cluster.server(way, &vec!["server:1"; ranks]);
        if is_full {
            let client = cluster.client("", "other:1");
            numbered("old", 8 * 1280)
                .chunks(16)
                .for_each(|it| _ = cluster.put(client, it));
        }
        let prompts = prompts(50, 64);
        server.hit_rate(&mut cluster, &prompts);
        assert!(
            prompts
                .iter()
                .all(|it| cluster.segments_of(&server.all_keys(it)).len() == 1),
            "{way:?}"
        );
        cluster.kill(0);
        let left = usable_share(&mut cluster, &server, &prompts);
        assert!((0.75..1.0).contains(&left), "{left} with {way:?}");
    }
}

#[test]
fn batches_that_nobody_asked_about_are_prompts_of_their_own() {
    let mut cluster = Cluster::new(Config::default(), &[10_000; 8]);
    let ranks = [0; 3].map(|_| cluster.client("", "server:1"));
    let keys_of = |prompt, rank| numbered(&format!("{prompt}_{rank}_"), 64);
    // Each rank is two prompts behind the one before.
    for (step, rank) in (0..104_usize).flat_map(|step| (0..3).map(move |rank| (step, rank))) {
        let prompt = step.checked_sub(2 * rank).filter(|&it| it < 100);
        prompt
            .into_iter()
            .for_each(|it| _ = cluster.put(ranks[rank], &keys_of(it, rank)));
    }
    cluster.kill(0);
    let is_whole = |&prompt: &usize| (0..3).all(|rank| cluster.count(&keys_of(prompt, rank)) == 64);
    assert_eq!((0..100).filter(is_whole).count(), 87);
}

#[test]
fn a_prompt_stays_on_its_donor_as_it_grows_on_any_server() {
    for (way, ranks) in [(Way::Plain, 1), (Way::Vllm, 2), (Way::Sglang, 2)] {
        let mut cluster = Cluster::new(Config::default(), &[4096; 4]);
        let servers = ["a:1", "b:1"].map(|home| cluster.server(way, &vec![home; ranks]));
        let prompts = prompts(8, 600);
        for (turn, blocks) in [256, 300, 301, 600].into_iter().enumerate() {
            prompts
                .iter()
                .for_each(|it| _ = servers[turn % 2].serve(&mut cluster, &it[..blocks]));
        }
        let donors = prompts
            .iter()
            .map(|it| cluster.segments_of(&servers[0].all_keys(it)));
        let donors: Vec<_> = donors.collect();
        assert!(
            donors.iter().all(|it| it.len() == 1),
            "{donors:?} with {way:?}"
        );
        assert_eq!(BTreeSet::from_iter(donors).len(), 4);
    }
}

#[test]
fn a_put_that_follows_a_get_goes_where_that_was() {
    let mut cluster = Cluster::new(Config::default(), &[100; 4]);
    let client = cluster.client("", "server:1");
    let (head, tail) = (numbered("head", 8), numbered("tail", 8));
    cluster.put(client, &head);
    cluster.get(client, &head);
    cluster.put(client, &tail);
    assert_eq!(cluster.segments_of(&head), cluster.segments_of(&tail));
}

#[test]
fn prompts_stay_whole_in_a_store_that_evicts_all_the_time() {
    let mut cluster = Cluster::new(no_lease(), &[2500; 4]);
    let (server, prompts) = (cluster.server(Way::Plain, &["server:1"]), agents(400, 6000));
    server.hit_rate(&mut cluster, &prompts);
    let is_split = |it: &&Prompt| cluster.segments_of(&server.all_keys(it)).len() > 1;
    let split = prompts[5800..].iter().filter(is_split).count();
    assert!(
        cluster.core.usage().evictions > 10_000 && split < 20,
        "{split} of 200"
    );
}

#[test]
fn ranks_that_lend_memory_keep_their_prompts_on_their_own_host() {
    for way in [Way::Vllm, Way::Sglang] {
        let mut cluster = Cluster::new(Config::default(), &[1000; 2]);
        let homes = ["server:1", "server:2"];
        (2..)
            .zip(homes)
            .for_each(|(donor, home)| cluster.join(donor, home, 1000, 0));
        let (server, prompts) = (cluster.server(way, &homes), prompts(10, 40));
        server.hit_rate(&mut cluster, &prompts);
        let used = cluster
            .report()
            .donors
            .into_iter()
            .map(|it| it.used_bytes / PAGE);
        assert_eq!(Vec::from_iter(used), [0, 0, 200, 200]);
    }
}

#[test]
fn one_writer_fills_every_donor_and_goes_on_using_them_all() {
    for donors in [4, 40] {
        let mut cluster = Cluster::new(Config::default(), &vec![2560 / donors; donors as usize]);
        let client = cluster.client("", "host0:1");
        let (first, later) = (numbered("first", 2560), numbered("later", 3 * 2560));
        first.chunks(8).for_each(|it| _ = cluster.put(client, it));
        assert_eq!(cluster.count(&first), 2560);
        later.chunks(8).for_each(|it| _ = cluster.put(client, it));
        assert_eq!(cluster.count(&first), 0);
    }
}

#[test]
fn a_prefix_that_many_prompts_share_draws_none_of_them_and_gets_a_second_copy() {
    let mut cluster = Cluster::new(Config::default(), &[4096; 8]);
    let server = cluster.server(Way::Sglang, &["server:1"]);
    let shared: Prompt = (1_000_000..1_000_200).collect();
    let prompts: Vec<_> = prompts(100, 32)
        .iter()
        .map(|it| [&shared[..], it].concat())
        .collect();
    for prompt in &prompts {
        server.serve(&mut cluster, prompt);
        cluster.wait(cluster.core.tick());
    }
    cluster.kill(0);
    let whole = prompts
        .iter()
        .filter(|it| server.usable(&mut cluster, it) == it.len())
        .count();
    assert!(whole >= 75, "{whole}");
}

#[test]
fn a_preferred_segment_is_honoured_unless_that_evicts_while_there_is_free_room() {
    for (address, name) in [("b:7", "b:7"), ("b:7", "b"), ("[::1]:7", "::1")] {
        let mut cluster = Cluster::new(Config::default(), &[8]);
        cluster.join(1, address, 8, 0);
        let client = cluster.client("", "host0:1");
        let keys = numbered("key", 24);
        keys.chunks(4)
            .for_each(|it| _ = cluster.put_as(client, preferring(it, name)));
        let segments = keys
            .chunks(8)
            .map(|it| Vec::from_iter(cluster.segments_of(it)).concat());
        assert_eq!(Vec::from_iter(segments), ["", "host0:1", address]);
    }
}

#[test]
fn local_first_keeps_a_full_store_local_and_a_prompt_does_not_draw_it_away() {
    let config = Config {
        local_first: true,
        ..Config::default()
    };
    let mut cluster = Cluster::new(config, &[40, 40]);
    let [near, far] = ["host0:9", "host1:9"].map(|home| cluster.client("", home));
    let theirs = cluster.fill(far, "theirs", 40);
    for (round, keys) in numbered("ours", 200).chunks(10).enumerate() {
        cluster.get(near, &theirs[..usize::from(round % 2 == 0)]);
        cluster.put(near, keys);
        assert_eq!(cluster.segments_of(keys), ["host0:1".to_owned()].into());
    }
}

#[test]
fn a_put_that_runs_out_of_room_takes_anothers_before_it_evicts() {
    let mut cluster = Cluster::new(Config::default(), &[1000, 1000]);
    let client = cluster.client("", "host0:1");
    cluster.put(client, &numbered("old", 999));
    cluster.put(client, &numbered("new", 100));
    assert_eq!(cluster.core.usage().evictions, 0);
}

#[test]
fn a_scrap_of_free_room_does_not_defeat_a_preferred_segment() {
    let mut cluster = Cluster::new(Config::default(), &[1000; 3]);
    let client = cluster.client("", "server:1");
    let old = cluster.fill(client, "old", 3003);
    let keys = old[1500..1501].iter().collect();
    cluster.call(client, Call::Remove(Remove { keys, force: true }));
    for segment in ["host0:1", "host1:1", "host2:1"] {
        let keys = numbered(segment, 32);
        cluster.put_as(client, preferring(&keys, segment));
        assert_eq!(cluster.segments_of(&keys), [segment.to_owned()].into());
    }
}

#[test]
fn soft_pins_outlast_the_plain_objects_of_every_donor() {
    let mut cluster = Cluster::new(Config::default(), &[8, 8]);
    let (client, pinned) = (cluster.client("", "host0:1"), numbered("pinned", 8));
    cluster.put_as(
        client,
        put_on(&pinned, |params| params.set_pinning(Pinning::Soft)),
    );
    cluster.fill(client, "plain", 8);
    cluster.put_as(client, preferring(&numbered("new", 4), "host0"));
    assert_eq!(cluster.count(&pinned), 8);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn no_call_evicts_much_more_than_it_stores(
        donors in prop::collection::vec((prop_oneof![1..8_u64, 64..256_u64], prop_oneof![Just(0), 1..64_u64]), 1..16),
        calls in prop::collection::vec((0..600_usize, 1..40_usize, 0..4_u32, any::<Option<u8>>()), 100),
    ) {
        let mut cluster = Cluster::new(no_lease(), &[64]);
        let (client, keys) = (cluster.client("", "host0:1"), numbered("key", 640));
        let mut joining = donors.into_iter().zip(1..);
        for (nth, (from, count, replicas, fault)) in calls.into_iter().enumerate() {
            if nth % 6 == 0 && let Some(((pages, disk_pages), donor)) = joining.next() {
                cluster.join(donor, &format!("host{}:{donor}", donor % 3), pages, disk_pages);
            }
            fault.into_iter().filter(|&it| it < 16).for_each(|it| cluster.kill(u64::from(it) + 1));
            let (keys, before) = (&keys[from..from + count], cluster.core.usage().evictions);
            match replicas {
                0 => _ = cluster.get(client, keys),
                _ => _ = cluster.put_as(client, PutStart { replicas, ..put_of(keys, PAGE) }),
            }
            let repaired = std::mem::take(&mut cluster.fetches);
            let evicted = cluster.core.usage().evictions - before;
            // A victim with three copies may push an object off each of three disks.
            let each = if cluster.core.catalog.has_disks { 3 } else { 1 };
            prop_assert!(evicted <= each * (count as u64 * u64::from(replicas.max(1)) + repaired), "{}", evicted);
        }
    }
}
