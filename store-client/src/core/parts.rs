//! Cutting a long batch into calls that the master takes.

use store_protocol::Keys;
use store_protocol::limits::{MAX_BATCH_KEY_BYTES, MAX_BATCH_KEYS};

/// The positions of a batch's keys, a call's worth at a time and in order.
///
/// A lookup that is [full](Keys::fill_one_call) tells the master that more may follow.
pub(crate) type Parts = std::vec::IntoIter<Vec<usize>>;

/// The parts of a batch, from the position of each key and the bytes that it adds to a call.
pub(crate) fn cut(keys: impl IntoIterator<Item = (usize, usize)>) -> Parts {
    let (mut parts, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    for (at, len) in keys {
        bytes += len;
        match parts.last_mut() {
            Some(part) if part.len() < MAX_BATCH_KEYS && bytes <= MAX_BATCH_KEY_BYTES => {
                part.push(at);
            }
            _ => {
                parts.push(vec![at]);
                bytes = len;
            }
        }
    }
    parts.into_iter()
}

/// The keys of each call that `keys` take. A batch that is one call is passed on as it is.
pub(crate) fn of(keys: Keys) -> impl Iterator<Item = Keys> {
    let (short, long) = match keys.fit_one_call() {
        true => (Some(keys).filter(|it| !it.is_empty()), Keys::default()),
        false => (None, keys),
    };
    let parts = cut(long.iter().map(<[u8]>::len).enumerate());
    short
        .into_iter()
        .chain(parts.map(move |part| long.select(&part)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use store_protocol::limits::MAX_KEY_BYTES;

    use super::*;

    #[test]
    fn a_batch_takes_as_few_calls_as_it_can() {
        let calls = |count: usize| {
            let keys = (0..count).map(usize::to_le_bytes).collect();
            Vec::from_iter(of(keys).map(|it| it.len()))
        };
        assert!(calls(0).is_empty());
        assert_eq!(calls(MAX_BATCH_KEYS), [MAX_BATCH_KEYS]);
        assert_eq!(calls(MAX_BATCH_KEYS + 1), [MAX_BATCH_KEYS, 1]);
    }

    proptest! {
        #[test]
        fn parts_keep_the_order_and_are_as_long_as_a_call_allows(
            lens in vec(0..=MAX_KEY_BYTES, 0..500),
        ) {
            let parts: Vec<_> = cut(lens.iter().copied().enumerate()).collect();
            prop_assert_eq!(parts.concat(), Vec::from_iter(0..lens.len()));
            for part in parts {
                let bytes: usize = part.iter().map(|&at| lens[at]).sum();
                let next = lens.get(part[part.len() - 1] + 1);
                prop_assert!(bytes <= MAX_BATCH_KEY_BYTES);
                prop_assert!(next.is_none_or(|next| bytes + next > MAX_BATCH_KEY_BYTES));
            }
        }
    }
}
