//! Seeded streams of prompts, and what least-recently-used eviction makes of them.

use std::collections::HashMap;
use std::ops::RangeFrom;

use fastrand::Rng;

use super::servers::Prompt;
use super::*;

/// Agents that each return to a growing prompt at a pace of their own, and now and then begin anew.
pub(super) fn agents(count: usize, requests: usize) -> Vec<Prompt> {
    let (mut rng, mut ids) = (Rng::with_seed(1), 0..);
    let begin = |rng: &mut Rng, ids: &mut RangeFrom<u64>| {
        (ids.take(rng.usize(10..40)).collect(), rng.u64(100..800))
    };
    let mut agents: Vec<(Prompt, u64)> = (0..count).map(|_| begin(&mut rng, &mut ids)).collect();
    let mut due: BTreeSet<_> = (0..count).map(|at| (rng.u64(..800), at)).collect();
    let turn = |_| {
        let (time, at) = due.pop_first().unwrap();
        if rng.u8(..30) == 0 {
            agents[at] = begin(&mut rng, &mut ids);
        }
        let (prompt, gap) = &mut agents[at];
        prompt.extend(ids.by_ref().take(rng.usize(1..=2)));
        due.insert((time + rng.u64(*gap * 3 / 4..*gap * 5 / 4), at));
        prompt.clone()
    };
    (0..requests).map(turn).collect()
}

/// Chats of which the past says nothing: any may go on next, and half of the turns begin a new one.
pub(super) fn chats(count: usize, requests: usize) -> Vec<Prompt> {
    let (mut rng, mut ids, mut chats) = (Rng::with_seed(2), 0.., vec![Prompt::new(); count]);
    let turn = |_| {
        let chat = &mut chats[rng.usize(..count)];
        if rng.bool() {
            chat.clear();
        }
        chat.extend(ids.by_ref().take(rng.usize(1..=12)));
        chat.clone()
    };
    (0..requests).map(turn).collect()
}

/// The share of the blocks that were found along with all those before them.
pub(super) fn lru_hit_rate(prompts: &[Prompt], room: usize) -> f64 {
    let (mut used_at, mut by_age) = (HashMap::new(), BTreeMap::new());
    let (mut hits, mut now) = (0, 0_u64);
    for prompt in prompts {
        hits += prompt
            .iter()
            .take_while(|&it| used_at.contains_key(it))
            .count();
        for &block in prompt.iter().rev() {
            now += 1;
            used_at
                .insert(block, now)
                .and_then(|earlier| by_age.remove(&earlier));
            by_age.insert(now, block);
        }
        while by_age.len() > room {
            used_at.remove(&by_age.pop_first().unwrap().1);
        }
    }
    hits as f64 / now as f64
}
