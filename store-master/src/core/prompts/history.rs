//! What one client did last, from which its next call goes on.

use super::call::{CallKind, CallPosition, ResolvedKeys, Role};
use super::table::{Prompt, PromptId, Prompts};
use crate::core::ids::Slot;

/// Nobody splits a lookup into batches shorter than this.
const MIN_BATCH_KEYS: usize = 128;

/// The longest prefix that is followed over several calls.
const MAX_PREFIX_KEYS: usize = 1 << 14;

/// How many keys that nobody asked about may pass for the rest of a client's prompt.
const MAX_GUESSED_KEYS: usize = 1024;

#[derive(Default)]
pub(crate) struct CallHistory {
    /// What its latest calls found, as long as they missed nothing.
    prefix: Vec<Slot>,
    /// Whether those were lookups, which the next lookup may go on from.
    is_open: bool,
    /// The prompt of its latest put, and whether it has found nothing since.
    written: Option<PromptId>,
    is_writing: bool,
    /// Whether it asks again before it puts, as SGLang does. Keys that it has asked about only once
    /// are then the rest of a prompt whose lookup stopped at the first miss.
    asks_twice: bool,
    /// The most keys that it has asked about at once.
    longest_ask: usize,
    /// Present if its latest lookup seemed to be one batch of a longer one.
    pub(crate) next_batch: Option<CallPosition>,
}

impl CallHistory {
    /// The objects that come before the first key of a call.
    pub(crate) fn prefix_of(&self, kind: CallKind) -> &[Slot] {
        match self.is_open || matches!(kind, CallKind::Put | CallKind::Upsert) {
            true => &self.prefix,
            false => &[],
        }
    }

    pub(crate) fn extend(&mut self, seen: &ResolvedKeys, kind: CallKind, position: CallPosition) {
        let (keys, leading) = (seen.items.len(), seen.leading);
        let is_saving = matches!(position.role, Role::SecondLook | Role::BehindMiss);
        match kind {
            CallKind::Ask => {
                self.longest_ask = self.longest_ask.max(keys);
                let is_full = keys == self.longest_ask && keys >= MIN_BATCH_KEYS;
                let role = if is_saving || leading < keys {
                    Role::BehindMiss
                } else {
                    Role::Further
                };
                let depth = position.depth + keys;
                let goes_on = is_full && (is_saving || leading == keys) && depth < MAX_PREFIX_KEYS;
                self.next_batch = (goes_on || seen.is_cut).then_some(CallPosition { role, depth });
            }
            CallKind::Get => self.next_batch = None,
            CallKind::Stat | CallKind::Put | CallKind::Upsert | CallKind::Retry => return,
        }
        if position.role == Role::SecondLook {
            return;
        }
        if !self.is_open || kind == CallKind::Get || self.prefix.len() > MAX_PREFIX_KEYS {
            self.prefix.clear();
        }
        let found = &seen.items[leading.saturating_sub(MAX_PREFIX_KEYS)..leading];
        self.prefix.extend(found.iter().flatten());
        self.is_open = kind == CallKind::Ask && leading == keys;
        self.is_writing &= leading == 0 || is_saving;
    }

    /// Takes note of a put of `keys` keys to `prompt`. If that turns out to be the rest of the
    /// client's previous one, this gives the object that had seemed to end that.
    pub(crate) fn put(
        &mut self,
        id: PromptId,
        prompt: &mut Prompt,
        keys: usize,
        prompts: &Prompts,
    ) -> Option<Slot> {
        self.asks_twice |= prompt.asks > 1;
        self.prefix.clear();
        let was_writing = std::mem::replace(&mut self.is_writing, true);
        let previous = self.written.replace(id).filter(|_| prompt.writer.is_none());
        let previous = prompts.get(previous?)?;

        if prompt.asks == 0 && prompt.donor.is_none_or(|it| Some(it) == previous.donor) {
            prompt.guessed_keys = previous.guessed_keys + keys;
        }
        if prompt.guessed_keys > MAX_GUESSED_KEYS {
            (prompt.donor, prompt.guessed_keys) = (None, 0);
            return None;
        }
        let continues = match prompt.asks {
            0 => previous.asks > 0,
            1 => self.asks_twice,
            _ => false,
        };
        if !continues || !was_writing {
            return None;
        }
        (prompt.donor, prompt.has_ranks) = (previous.donor, previous.has_ranks);
        (prompt.rhythm, prompt.stored_keys) = (previous.rhythm, previous.stored_keys);
        prompt.asks = previous.asks;
        previous.last
    }
}
