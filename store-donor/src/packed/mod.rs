//! The map for whatever a donor keeps of each copy.
//!
//! It is a B-tree whose leaves are runs of bytes. So an entry costs no allocation and little more than
//! its content, and no change moves more than a few KiB, however long the map is.

mod pack;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, mem};

use store_protocol::Id;

pub(crate) use self::pack::{Pack, Packer, Unpacker};

/// A longer leaf is split, and a shorter one joins the one before it.
const MAX_LEAF_BYTES: usize = 2 << 10;
const MIN_LEAF_BYTES: usize = MAX_LEAF_BYTES / 3;

/// A leaf's allocation grows and shrinks by this much.
const STEP_BYTES: usize = 128;

/// Values by id, in order.
pub(crate) struct PackedMap<V> {
    /// Each by the least id that it may hold. None is empty.
    leaves: BTreeMap<Id, Leaf>,
    len: usize,
    /// Where a value is packed, to learn how much room it needs.
    scratch: Vec<u8>,
    values: PhantomData<V>,
}

#[derive(Default)]
struct Leaf {
    /// Entries of one epoch, in order: each a serial number, a length, and a value of that length.
    bytes: Vec<u8>,
    /// No serial number is higher. Most new ones are, and so need no search.
    ceiling: u64,
}

struct Entry<'a> {
    serial: u64,
    value: &'a [u8],
    /// Of all of it, in its leaf.
    place: Range<usize>,
}

impl<V: Pack> PackedMap<V> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn get(&self, id: Id) -> Option<V> {
        let (start, leaf) = self.leaves.range(..=id).next_back()?;
        let entry = leaf.find(id.serial).ok()?;
        (start.epoch == id.epoch).then(|| entry.unpack(id))
    }

    /// The entry of `limit`, or else the last before that.
    pub(crate) fn last_up_to(&self, limit: Id) -> Option<(Id, V)> {
        (self.leaves.range(..=limit).rev()).find_map(|(start, leaf)| {
            let is_within = |it: &Entry<'_>| start.epoch < limit.epoch || it.serial <= limit.serial;
            let entry = leaf.entries().take_while(is_within).last()?;
            let id = Id {
                serial: entry.serial,
                ..*start
            };
            Some((id, entry.unpack(id)))
        })
    }

    /// Returns the value that it replaces.
    pub(crate) fn insert(&mut self, id: Id, value: &V) -> Option<V> {
        self.scratch.clear();
        value.pack(id, &mut Packer(&mut self.scratch));
        let len = self.scratch.len();
        Packer(&mut self.scratch)
            .number(id.serial)
            .number(len as u64);
        self.scratch.rotate_left(len);

        let leaf = match leaf_for(&mut self.leaves, id) {
            Some((_, leaf)) => leaf,
            None => self.leaves.entry(Id { serial: 0, ..id }).or_default(),
        };
        let (place, replaced) = match leaf.find(id.serial) {
            Ok(entry) => (entry.place.clone(), Some(entry.unpack(id))),
            Err(at) => (at..at, None),
        };
        leaf.replace(place, &self.scratch);
        leaf.ceiling = leaf.ceiling.max(id.serial);
        if let Some((serial, back)) = leaf.split() {
            self.leaves.insert(Id { serial, ..id }, back);
        }
        self.len += usize::from(replaced.is_none());
        replaced
    }

    pub(crate) fn remove(&mut self, id: Id) -> Option<V> {
        let (start, leaf) = leaf_for(&mut self.leaves, id)?;
        let entry = leaf.find(id.serial).ok()?;
        let removed = entry.unpack(id);
        leaf.replace(entry.place, &[]);
        if leaf.bytes.len() < MIN_LEAF_BYTES {
            self.merge_back(start);
        }
        self.len -= 1;
        Some(removed)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, V)> {
        self.iter_after(None)
    }

    /// The entries that follow `last`, or all.
    pub(crate) fn iter_after(&self, last: Option<Id>) -> impl Iterator<Item = (Id, V)> {
        let first_leaf = last.and_then(|it| self.leaves.range(..=it).next_back());
        let start = first_leaf.map_or(Id::default(), |(&start, _)| start);
        (self.leaves.range(start..)).flat_map(move |(&Id { epoch, .. }, leaf)| {
            leaf.entries().filter_map(move |entry| {
                let serial = entry.serial;
                let id = Id { epoch, serial };
                (Some(id) > last).then(|| (id, entry.unpack(id)))
            })
        })
    }

    /// Moves a leaf's entries to the one before it. The first of an epoch stays until it is empty.
    fn merge_back(&mut self, start: Id) {
        let short = self.leaves.remove(&start).expect("a leaf starts there");
        if short.bytes.is_empty() {
            return;
        }
        let Some((_, before)) = leaf_for(&mut self.leaves, start) else {
            self.leaves.insert(start, short);
            return;
        };
        let end = before.bytes.len();
        before.replace(end..end, &short.bytes);
        before.ceiling = short.ceiling;
        if let Some((serial, back)) = before.split() {
            self.leaves.insert(Id { serial, ..start }, back);
        }
    }
}

/// The leaf in which `id` belongs, and its start.
fn leaf_for(leaves: &mut BTreeMap<Id, Leaf>, id: Id) -> Option<(Id, &mut Leaf)> {
    let (&start, leaf) = leaves.range_mut(..=id).next_back()?;
    (start.epoch == id.epoch).then_some((start, leaf))
}

impl<V> Default for PackedMap<V> {
    fn default() -> Self {
        Self {
            leaves: BTreeMap::new(),
            len: 0,
            scratch: Vec::new(),
            values: PhantomData,
        }
    }
}

impl<V: Pack + fmt::Debug> fmt::Debug for PackedMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Leaf {
    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut rest = Unpacker(&self.bytes);
        std::iter::from_fn(move || {
            let start = self.bytes.len() - rest.0.len();
            (!rest.0.is_empty()).then(|| Entry {
                serial: rest.number(),
                value: rest.bytes(),
                place: start..self.bytes.len() - rest.0.len(),
            })
        })
    }

    /// The entry, or else where it belongs.
    fn find(&self, serial: u64) -> Result<Entry<'_>, usize> {
        if serial > self.ceiling {
            return Err(self.bytes.len());
        }
        match self.entries().find(|it| it.serial >= serial) {
            Some(entry) if entry.serial == serial => Ok(entry),
            Some(next) => Err(next.place.start),
            None => Err(self.bytes.len()),
        }
    }

    fn replace(&mut self, place: Range<usize>, with: &[u8]) {
        let (bytes, end) = (&mut self.bytes, place.start + with.len());
        let (old_len, len) = (bytes.len(), bytes.len() - place.end + end);
        if (len..len + 2 * STEP_BYTES).contains(&bytes.capacity()) {
            bytes.resize(len.max(old_len), 0);
            bytes.copy_within(place.end..old_len, end);
            bytes[place.start..end].copy_from_slice(with);
            bytes.truncate(len);
        } else {
            // Shrinking in place would leave holes between the leaves, each too small for another.
            let old = mem::replace(bytes, Vec::with_capacity(len.next_multiple_of(STEP_BYTES)));
            for part in [&old[..place.start], with, &old[place.end..]] {
                bytes.extend_from_slice(part);
            }
        }
    }

    /// Takes the back half off a leaf that is too long, and returns it with its first serial number.
    fn split(&mut self) -> Option<(u64, Self)> {
        let len = self.bytes.len();
        if len <= MAX_LEAF_BYTES {
            return None;
        }
        let cuts = self.entries().skip(1).map(|it| (it.serial, it.place.start));
        let (serial, at) = cuts.min_by_key(|(_, at)| at.abs_diff(len / 2))?;
        let mut back = Self::default();
        back.replace(0..0, &self.bytes[at..]);
        self.replace(at..len, &[]);
        (back.ceiling, self.ceiling) = (self.ceiling, serial);
        Some((serial, back))
    }
}

impl Entry<'_> {
    fn unpack<V: Pack>(&self, id: Id) -> V {
        V::unpack(id, &mut Unpacker(self.value))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;

    impl Pack for Vec<u8> {
        fn pack(&self, _: Id, packer: &mut Packer<'_>) {
            packer.bytes(self);
        }

        fn unpack(_: Id, unpacker: &mut Unpacker<'_>) -> Self {
            unpacker.bytes().to_vec()
        }
    }

    fn id() -> impl Strategy<Value = Id> {
        let serial = prop_oneof![20 => 0..60_u64, 1 => Just(u64::MAX)];
        (0..3_u64, serial).prop_map(|(epoch, serial)| Id { epoch, serial })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn it_holds_what_a_plain_map_does(
            edits in vec((id(), option::of(prop_oneof![30 => 0..600_usize, 1 => Just(5000)])), 0..600),
            last in option::of(id()),
        ) {
            let (mut packed, mut plain) = (PackedMap::default(), BTreeMap::new());
            for (nth, (id, len)) in edits.into_iter().enumerate() {
                prop_assert_eq!(packed.get(id), plain.get(&id).cloned());
                let before = plain.range(..=id).next_back().map(|(&id, value)| (id, Vec::clone(value)));
                prop_assert_eq!(packed.last_up_to(id), before);
                match len.map(|len| vec![nth as u8; len]) {
                    Some(value) => prop_assert_eq!(packed.insert(id, &value), plain.insert(id, value)),
                    None => prop_assert_eq!(packed.remove(id), plain.remove(&id)),
                }
            }
            prop_assert_eq!(packed.len(), plain.len());
            let following = plain.clone().into_iter().filter(|&(id, _)| Some(id) > last);
            prop_assert!(packed.iter_after(last).eq(following));

            plain.into_keys().for_each(|id| _ = packed.remove(id));
            prop_assert!(packed.leaves.is_empty());
        }
    }
}
