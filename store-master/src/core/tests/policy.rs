//! What the policy makes of whole workloads.

use fastrand::Rng;

use super::servers::{Cluster, Prompt, Way};
use super::workloads::{agents, chats, lru_hit_rate};
use super::*;

const ROOM: u64 = 512;

fn hit_rate(prompts: &[Prompt], donors: u64, way: Way, ranks: usize) -> f64 {
    let mut cluster = Cluster::new(no_lease(), &vec![ROOM / donors; donors as usize]);
    let server = cluster.server(way, &vec!["server:1"; ranks]);
    server.hit_rate(&mut cluster, prompts)
}

fn gain_over_lru(prompts: impl IntoIterator<Item = Prompt>) -> f64 {
    let prompts = Vec::from_iter(prompts);
    hit_rate(&prompts, 1, Way::Plain, 1) / lru_hit_rate(&prompts, ROOM as usize)
}

#[test]
fn agents_that_do_not_all_fit_are_served_however_they_call_and_wherever_the_room_is() {
    let prompts = agents(40, 1500);
    let plain = hit_rate(&prompts, 1, Way::Plain, 1);
    assert!(
        plain > lru_hit_rate(&prompts, ROOM as usize) + 0.2,
        "{plain}"
    );
    for (donors, way, ranks) in [(8, Way::Plain, 1), (2, Way::Vllm, 2), (2, Way::Sglang, 2)] {
        let rate = hit_rate(&prompts, donors, way, ranks);
        assert!(
            rate > plain - 0.02,
            "{rate} of {plain} with {donors} donors and {way:?}"
        );
    }
}

#[test]
fn a_loop_that_is_longer_than_the_store_is_served_in_part() {
    let prompts: Vec<_> = (0..1000)
        .map(|n| (n % 50 * 20..).take(20).collect())
        .collect();
    assert_eq!(lru_hit_rate(&prompts, ROOM as usize), 0.0);
    let rate = hit_rate(&prompts, 2, Way::Plain, 1);
    assert!(rate > 0.3, "{rate}");
}

#[test]
fn where_the_past_says_nothing_it_is_as_good_as_lru() {
    let gain = gain_over_lru(chats(50, 6000));
    assert!(gain > 0.97, "{gain}");
}

#[test]
fn prompts_that_return_outlast_a_flood_of_those_that_do_not() {
    let mut rng = Rng::with_seed(1);
    let prompts = (0..4000).map(|n| match rng.u8(..4) {
        0 => rng.u64(..40),
        _ => 100 + n,
    });
    let gain = gain_over_lru(prompts.map(|it| (10 * it..10 * it + 10).collect()));
    assert!(gain > 2.0, "{gain}");
}

#[test]
fn popular_keys_get_more_hits_than_under_lru() {
    let mut rng = Rng::with_seed(2);
    let gain = gain_over_lru((0..30_000).map(|_| vec![1e5_f64.powf(rng.f64()) as u64]));
    assert!(gain > 1.05, "{gain}");
}

#[test]
fn keys_that_were_popular_give_way_when_the_load_moves_on() {
    let mut rng = Rng::with_seed(3);
    let gain = gain_over_lru((0..30_000).map(|n| vec![n / 3000 * 1000 + rng.u64(..400)]));
    assert!(gain > 0.98, "{gain}");
}

#[test]
fn a_prompt_gives_way_tail_first_in_whatever_order_its_ranks_got_it() {
    let mut cluster = Cluster::new(no_lease(), &[64]);
    let server = cluster.server(Way::Vllm, &["server:1"; 4]);
    let prompt: Prompt = (0..64).collect();
    assert_eq!([0; 2].map(|_| server.serve(&mut cluster, &prompt)), [0, 64]);
    server.serve(&mut cluster, &Vec::from_iter(100..110));
    assert_eq!(server.usable(&mut cluster, &prompt), 54);
}

#[test]
fn only_the_tail_of_a_slow_prompt_that_was_looked_up_gives_way_as_it_arrives() {
    let mut cluster = Cluster::new(no_lease(), &[200]);
    let (server, writer) = (
        cluster.server(Way::Plain, &["a:1"]),
        cluster.client("", "b:1"),
    );
    let (quick, slow): (Prompt, Prompt) = ((0..150).collect(), (1000..1150).collect());
    let serve_quick = |cluster: &mut Cluster| (0..20).map(|_| server.serve(cluster, &quick)).min();
    for _ in 0..10 {
        serve_quick(&mut cluster);
        server.serve(&mut cluster, &slow);
    }
    assert!(server.usable(&mut cluster, &quick) >= 150 - 32);
    assert!((32..150).contains(&server.usable(&mut cluster, &slow)));

    // Nobody has asked about the one, and nothing is known of the other.
    serve_quick(&mut cluster);
    assert!(
        !cluster
            .put(writer, &server.all_keys(&slow))
            .contains(&Status::Declined)
    );
    serve_quick(&mut cluster);
    let new: Prompt = (2000..2150).collect();
    server.serve(&mut cluster, &new);
    assert_eq!(server.usable(&mut cluster, &new), 150);
}

#[test]
fn a_caller_that_reads_back_what_it_puts_always_finds_it() {
    let (mut cluster, mut rng) = (Cluster::new(no_lease(), &[500]), Rng::with_seed(4));
    let client = cluster.client("", "server:1");
    for _ in 0..200 {
        let keys = numbered(&format!("{}_", 10_f64.powf(rng.f64()) as u64), 200);
        cluster.ask(client, Call::Exists, &keys);
        cluster.put(client, &keys);
        assert_eq!(cluster.get(client, &keys), 200);
    }
}
