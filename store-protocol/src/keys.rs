use bytes::Bytes;

use crate::limits::{MAX_BATCH_KEY_BYTES, MAX_BATCH_KEYS, MAX_KEY_BYTES};

/// The keys of a batch, packed so that a batch costs two allocations and not one for each key.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Keys {
    #[prost(bytes = "bytes", tag = "1")]
    bytes: Bytes,
    #[prost(uint32, repeated, tag = "2")]
    lens: Vec<u32>,
}

impl Keys {
    /// How many keys there are.
    pub fn len(&self) -> usize {
        self.lens.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.lens.is_empty()
    }

    /// The keys in order. One whose stated length runs past the packed bytes comes out empty.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        self.lens.iter().map(move |&len| {
            let key;
            (key, rest) = rest.split_at_checked(len as usize).unwrap_or_default();
            key
        })
    }

    /// One of these keys, with no copy.
    pub(crate) fn share(&self, key: &[u8]) -> Bytes {
        self.bytes.slice_ref(key)
    }

    /// The keys at `positions`, which must ascend.
    pub fn select(&self, positions: &[usize]) -> Self {
        if positions.len() == self.len() {
            return self.clone();
        }
        let mut wanted = positions.iter().peekable();
        self.iter()
            .enumerate()
            .filter_map(|(at, key)| wanted.next_if_eq(&&at).map(|_| key))
            .collect()
    }

    /// Whether one call may carry all these keys.
    pub fn fit_one_call(&self) -> bool {
        self.len() <= MAX_BATCH_KEYS && self.bytes.len() <= MAX_BATCH_KEY_BYTES
    }

    /// Whether a call may have no room for another key, as when a longer batch was cut here.
    pub fn fill_one_call(&self) -> bool {
        self.len() >= MAX_BATCH_KEYS || self.bytes.len() + MAX_KEY_BYTES > MAX_BATCH_KEY_BYTES
    }

    /// Whether an object may have this key.
    pub fn is_valid(key: &[u8]) -> bool {
        (1..=MAX_KEY_BYTES).contains(&key.len())
    }
}

/// An invalid key is packed as an empty one, so that it fails alone and costs the batch nothing.
impl<K: AsRef<[u8]>> FromIterator<K> for Keys {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut bytes = Vec::new();
        let pack = |key: K| {
            let key = Some(key.as_ref()).filter(|key| Self::is_valid(key));
            bytes.extend_from_slice(key.unwrap_or_default());
            key.map_or(0, |key| key.len() as u32)
        };
        let lens = keys.into_iter().map(pack).collect();
        Self {
            bytes: bytes.into(),
            lens,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn selected_keys_come_out_as_they_went_in(
            input in vec((vec(any::<u8>(), 0..20), any::<bool>()), 0..20),
        ) {
            let keys: Keys = input.iter().map(|(key, _)| key).collect();
            let positions: Vec<_> = (0..input.len()).filter(|&at| input[at].1).collect();
            let selected = keys.select(&positions);
            prop_assert!(selected.iter().eq(positions.iter().map(|&at| &input[at].0)));
        }
    }

    #[test]
    fn lengths_past_the_end_give_empty_keys() {
        let keys = Keys {
            bytes: Bytes::from_static(b"abc"),
            lens: vec![2, u32::MAX, 1],
        };
        assert_eq!(keys.iter().collect::<Vec<_>>(), [&b"ab"[..], b"", b""]);
    }
}
