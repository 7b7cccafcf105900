//! Pins, and when the soft ones end.

use std::collections::BTreeSet;
use std::time::Duration;

use store_protocol::limits::MAX_SOFT_PIN;
use store_protocol::{PinAndGroup, Pinning};

use crate::core::ids::Slot;
use crate::core::tables::Map;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pin {
    None,
    /// Evicted last, until the end that [`SoftPins`] has for it.
    Soft,
    /// Never evicted.
    Hard,
}

/// The ends of the soft pins.
#[derive(Default)]
pub(crate) struct SoftPins {
    ends: Map<Slot, Duration>,
    by_end: BTreeSet<(Duration, Slot)>,
}

impl SoftPins {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn end_of(&self, slot: Slot) -> Option<Duration> {
        self.ends.get(&slot).copied()
    }

    pub(crate) fn insert(&mut self, slot: Slot, end: Duration) {
        self.ends.insert(slot, end);
        self.by_end.insert((end, slot));
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if let Some(end) = self.ends.remove(&slot) {
            self.by_end.remove(&(end, slot));
        }
    }

    /// Takes out a pin that has ended.
    pub(crate) fn pop_ended(&mut self, now: Duration) -> Option<Slot> {
        let &(_, slot) = self.by_end.first().filter(|(end, _)| *end <= now)?;
        self.remove(slot);
        Some(slot)
    }
}

/// An object's pin, and its end if it has one.
pub(crate) fn pin_of(pin_and_group: &PinAndGroup, now: Duration) -> (Pin, Option<Duration>) {
    let soft_pin = Duration::from_micros(pin_and_group.soft_pin_micros).min(MAX_SOFT_PIN);
    match pin_and_group.pinning() {
        Pinning::Hard => (Pin::Hard, None),
        Pinning::Soft if !soft_pin.is_zero() => (Pin::Soft, Some(now + soft_pin)),
        _ => (Pin::None, None),
    }
}
