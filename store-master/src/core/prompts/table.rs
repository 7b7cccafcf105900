//! Which prompt the keys of a put belong to.
//!
//! Nobody names prompts to the store. But a server asks about a prompt's keys before it computes
//! them, so the keys that one call missed are one prompt, and go on from the last that it found.
//! The master expects puts of those, by any client and in any number of batches.

use crate::core::ids::{DonorId, SessionId, Slot};
use crate::core::policy::Rhythm;

/// The prompts, and the keys of them, that can await their puts. Newer ones push older ones out,
/// which then pass for new prompts.
const MAX_PROMPTS: usize = 1 << 14;
const MAX_EXPECTED: usize = 1 << 17;

pub(crate) struct Prompts {
    /// A ring, by the low bits of their ids.
    prompts: Vec<(PromptId, Prompt)>,
    last_id: PromptId,
    /// By hash: a fingerprint, the low half of a prompt's id, and a depth. Or zero.
    expected: Vec<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct PromptId(u32);

/// The part of a prompt that was missing, between the call that found so and its puts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prompt {
    /// On the policy's clock.
    pub(crate) used_at: u64,
    /// What its next block gets, if that has no past.
    pub(crate) rhythm: Rhythm,
    /// Where its latest block lies.
    pub(crate) donor: Option<DonorId>,
    /// The block that it goes on from, until its first new block has been put.
    pub(crate) anchor: Option<Slot>,
    /// The depth of its last key, and that key's object once it has one.
    pub(crate) last_depth: usize,
    pub(crate) last: Option<Slot>,
    /// How often its keys were asked about before a put.
    pub(crate) asks: u8,
    /// Who put to it first, and whether another has since. Those are ranks of one server.
    pub(crate) writer: Option<SessionId>,
    pub(crate) has_ranks: bool,
    pub(crate) stored_keys: usize,
    /// The keys that were taken to belong to it though nobody had asked about them.
    pub(crate) guessed_keys: usize,
}

impl Default for Prompts {
    fn default() -> Self {
        Self {
            prompts: Vec::new(),
            last_id: PromptId::default(),
            expected: vec![0; MAX_EXPECTED],
        }
    }
}

impl Prompts {
    pub(crate) fn insert(&mut self, prompt: Prompt) -> PromptId {
        let id = PromptId(self.last_id.0.wrapping_add(1));
        let at = id.0 as usize % MAX_PROMPTS;
        self.prompts
            .resize(self.prompts.len().max(at + 1), Default::default());
        (self.prompts[at], self.last_id) = ((id, prompt), id);
        id
    }

    pub(crate) fn get(&self, id: PromptId) -> Option<&Prompt> {
        let (known, prompt) = self.prompts.get(id.0 as usize % MAX_PROMPTS)?;
        (*known == id).then_some(prompt)
    }

    /// Changes a prompt, unless newer ones have pushed it out.
    pub(crate) fn update(&mut self, id: PromptId, change: impl FnOnce(&mut Prompt)) {
        if self.get(id).is_some() {
            change(&mut self.prompts[id.0 as usize % MAX_PROMPTS].1);
        }
    }

    /// A lookup has missed these keys of a prompt, each given by its depth and its hash.
    /// Of a prompt that `is_known`, those that an earlier lookup has placed stay as they are.
    pub(crate) fn ask(
        &mut self,
        id: PromptId,
        misses: impl DoubleEndedIterator<Item = (usize, u64)>,
        is_known: bool,
    ) {
        let mut last_depth = 0;
        // A put is known by its first key, so that must not be pushed out by those behind it.
        for (depth, hash) in misses.rev() {
            if !is_known
                || self
                    .entry(hash)
                    .is_none_or(|it| (it >> 16) as u16 != id.0 as u16)
            {
                self.expect(hash, id, depth);
                last_depth = last_depth.max(depth);
            }
        }
        self.update(id, |prompt| {
            prompt.asks = prompt.asks.saturating_add(1);
            prompt.last_depth = prompt.last_depth.max(last_depth);
        });
    }

    /// Notes that the key with this hash lies at `depth` of a prompt.
    pub(crate) fn expect(&mut self, hash: u64, id: PromptId, depth: usize) {
        let depth = u16::try_from(depth).unwrap_or(u16::MAX);
        self.expected[place_of(hash)] =
            hash << 32 | u64::from(id.0 as u16) << 16 | u64::from(depth);
    }

    /// The prompt that expects the key with this hash, and at what depth.
    pub(crate) fn expecting(&self, hash: u64) -> Option<(PromptId, usize)> {
        let entry = self.entry(hash)?;
        let (low, depth) = ((entry >> 16) as u16, entry as u16);
        let &(id, _) = self.prompts.get(usize::from(low) % MAX_PROMPTS)?;
        (id.0 as u16 == low).then_some((id, depth.into()))
    }

    /// Stops expecting the key with this hash, and gives its depth.
    pub(crate) fn take(&mut self, hash: u64) -> Option<usize> {
        let depth = self.entry(hash)? as u16;
        self.expected[place_of(hash)] = 0;
        Some(depth.into())
    }

    fn entry(&self, hash: u64) -> Option<u64> {
        Some(self.expected[place_of(hash)]).filter(|it| it >> 32 == hash & u64::from(u32::MAX))
    }
}

fn place_of(hash: u64) -> usize {
    (hash >> 32) as usize % MAX_EXPECTED
}
