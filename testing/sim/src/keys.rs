//! The few keys that all clients fight over.

use store_protocol::Keys;

/// A key is one letter.
pub(crate) type Key = char;

pub(crate) const ALL: std::ops::RangeInclusive<Key> = 'a'..='l';

pub(crate) fn pack(keys: impl IntoIterator<Item = Key>) -> Keys {
    keys.into_iter().map(|key| [key as u8]).collect()
}

pub(crate) fn unpack(keys: &Keys) -> Vec<Key> {
    keys.iter().map(|key| key[0].into()).collect()
}

/// A regular expression that matches `keys` alone.
pub(crate) fn pattern(keys: &[Key]) -> String {
    format!("[-{}]", String::from_iter(keys))
}
