//! What least-recently-used eviction would make of a trace.

use std::collections::{BTreeMap, HashMap};

use super::trace::Prompt;

/// The share of all blocks that a cache of `capacity` blocks has along with those before them.
pub(super) fn hit_rate(prompts: &[Prompt], capacity: usize) -> f64 {
    let (mut used_at, mut by_age) = (HashMap::new(), BTreeMap::new());
    let (mut hits, mut now) = (0, 0_u64);
    for prompt in prompts {
        hits += prompt
            .iter()
            .take_while(|&it| used_at.contains_key(it))
            .count();
        for &block in prompt {
            now += 1;
            if let Some(earlier) = used_at.insert(block, now) {
                by_age.remove(&earlier);
            }
            by_age.insert(now, block);
            if by_age.len() > capacity
                && let Some((_, oldest)) = by_age.pop_first()
            {
                used_at.remove(&oldest);
            }
        }
    }
    hits as f64 / now as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_counts_only_behind_its_whole_prefix() {
        let prompts = [vec![1, 2], vec![3], vec![1, 2]];
        assert_eq!(hit_rate(&prompts, 3), 0.4);
        assert_eq!(hit_rate(&prompts, 2), 0.0);
    }
}
