//! The policy alone, in a cache of equal blocks, against least-recently-used eviction.

use std::collections::HashMap;

use fastrand::Rng;

use super::*;

const ROOM: usize = 1000;

type Prompt = Vec<u64>;

/// The share of the blocks that were found along with all those before them.
fn hit_rate(prompts: &[Prompt], is_lru: bool) -> f64 {
    let (mut policy, mut lru) = (Policy::default(), List::<1>::default());
    let (mut slots, mut keys) = (HashMap::new(), Vec::new());
    let mut hits = 0;
    for prompt in prompts {
        hits += prompt
            .iter()
            .take_while(|&it| slots.contains_key(it))
            .count();
        let found: Vec<_> = prompt
            .iter()
            .filter_map(|it| slots.get(it).copied())
            .collect();
        policy.used(&found);
        found.iter().for_each(|&slot| lru.push_back(0, slot));

        let mut stored = Vec::new();
        for &key in prompt {
            if slots.contains_key(&key) {
                continue;
            }
            let mut slot = Slot(keys.len() as u32);
            if keys.len() < ROOM {
                keys.push(key);
            } else {
                slot = if is_lru {
                    lru.first_of(0)
                } else {
                    policy.victim()
                }
                .unwrap();
                let evicted = std::mem::replace(&mut keys[slot.0 as usize], key);
                policy.evicted(slot, &evicted.to_le_bytes());
                policy.withhold(slot);
                slots.remove(&evicted);
            }
            policy.reset(slot);
            lru.push_back(0, slot);
            slots.insert(key, slot);
            stored.push((slot, key.to_le_bytes()));
        }
        stored.iter().for_each(|it| policy.offer(it.0, Tier::Plain));
        policy.stored(
            stored.iter().map(|(slot, key)| (*slot, &key[..])),
            keys.len(),
        );
    }
    hits as f64 / prompts.iter().map(Vec::len).sum::<usize>() as f64
}

fn gain_over_lru(prompts: impl Iterator<Item = Prompt>) -> f64 {
    let prompts: Vec<_> = prompts.collect();
    hit_rate(&prompts, false) / hit_rate(&prompts, true)
}

#[test]
fn prompts_that_return_outlast_a_flood_of_those_that_do_not() {
    let mut rng = Rng::with_seed(1);
    let prompts = (0..8000).map(|n| match rng.u8(..4) {
        0 => rng.u64(..80),
        _ => 100 + n,
    });
    let gain = gain_over_lru(prompts.map(|it| (10 * it..10 * it + 10).collect()));
    assert!(gain > 2.0, "{gain}");
}

#[test]
fn popular_keys_get_more_hits_than_under_lru() {
    let mut rng = Rng::with_seed(2);
    let gain = gain_over_lru((0..60_000).map(|_| vec![1e5_f64.powf(rng.f64()) as u64]));
    assert!(gain > 1.05, "{gain}");
}

#[test]
fn keys_that_were_popular_give_way_when_the_load_moves_on() {
    let mut rng = Rng::with_seed(3);
    let gain = gain_over_lru((0..60_000).map(|n| vec![n / 6000 * 1000 + rng.u64(..800)]));
    assert!(gain > 0.98, "{gain}");
}

#[test]
fn a_ghost_is_found_once_and_the_oldest_are_forgotten() {
    let mut ghosts = Ghosts::default();
    ghosts.fit(1);
    let count = 4 * Ghosts::room_for(1) as u32;
    (0..count).for_each(|n| ghosts.insert(&n.to_le_bytes(), Class::LongPut, n));
    let last = count - 1;
    assert_eq!(
        ghosts.take(&last.to_le_bytes()),
        Some((Class::LongPut, last))
    );
    assert_eq!(ghosts.take(&last.to_le_bytes()), None);
    let early = (0..1000_u32).filter_map(|n| ghosts.take(&n.to_le_bytes()));
    assert!(early.count() < 10);
}
