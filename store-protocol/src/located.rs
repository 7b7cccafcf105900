//! The objects of an answer, packed as records.
//!
//! As nested messages they cost more to write and read than a small object costs to move. A later
//! release adds to them in further fields, each with one entry for each object.

use std::ops::{Deref, DerefMut};

use bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};
use smallvec::SmallVec;

use crate::{Extent, Id, Object, Placement, Status};

const RECORDS_TAG: u32 = 1;

const OBJECT_BYTES: usize = 16 + 8 + 1;
const PLACEMENT_BYTES: usize = 16 + 4 + 4;
const EXTENT_BYTES: usize = 8 + 8;

/// One [`Object`] for each key of a call.
///
/// On the wire, field 1 holds their records, with numbers little-endian and an [`Id`] as two `u64`:
///
/// | Record | Fields |
/// |---|---|
/// | Object | `u8` status; then, if that is [`Status::Done`], version, `u64` length, `u8` count, placements |
/// | Placement | id, `u32` site, `u32` count, extents |
/// | Extent | `u64` address, `u64` length |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Objects(Vec<Object>);

impl Objects {
    fn records_len(&self) -> usize {
        let of_placement = |it: &Placement| PLACEMENT_BYTES + EXTENT_BYTES * it.extents.len();
        let found = self.iter().filter(|it| it.status == Status::Done);
        let found =
            found.map(|it| OBJECT_BYTES + it.placements.iter().map(of_placement).sum::<usize>());
        self.len() + found.sum::<usize>()
    }
}

impl Message for Objects {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        // A slice takes small numbers faster than a buffer that may have to grow.
        let mut records = vec![0; self.records_len()];
        let mut rest = &mut records[..];
        self.iter().for_each(|object| put_object(&mut rest, object));
        encoding::bytes::encode(RECORDS_TAG, &records, buf);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != RECORDS_TAG {
            return encoding::skip_field(wire_type, tag, buf, context);
        }
        let mut records = bytes::Bytes::new();
        encoding::bytes::merge(wire_type, &mut records, buf, context)?;
        let mut rest = &records[..];
        self.0
            .reserve(rest.len() / (OBJECT_BYTES + PLACEMENT_BYTES + EXTENT_BYTES));
        while !rest.is_empty() {
            let object =
                take_object(&mut rest).filter(|_| self.len() < crate::limits::MAX_BATCH_KEYS);
            #[allow(deprecated, reason = "prost has no other way to make its error")]
            self.0.push(
                object.ok_or_else(|| {
                    DecodeError::new("a record is cut short, or there are too many")
                })?,
            );
        }
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        let len = self.records_len();
        encoding::key_len(RECORDS_TAG) + encoding::encoded_len_varint(len as u64) + len
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

fn put_object(out: &mut &mut [u8], object: &Object) {
    out.put_u8(object.status as u8);
    if object.status != Status::Done {
        return;
    }
    put_id(out, object.version);
    out.put_u64_le(object.len);
    out.put_u8(u8::try_from(object.placements.len()).expect("an object has a few copies"));
    for placement in &object.placements {
        put_id(out, placement.id);
        out.put_u32_le(placement.site);
        out.put_u32_le(placement.extents.len() as u32);
        for extent in &placement.extents {
            out.put_u64_le(extent.addr);
            out.put_u64_le(extent.len);
        }
    }
}

fn put_id(out: &mut &mut [u8], id: Id) {
    out.put_u64_le(id.epoch);
    out.put_u64_le(id.serial);
}

fn take_object(rest: &mut &[u8]) -> Option<Object> {
    let mut object = Object::from(Status::from_wire(rest.try_get_u8().ok()?.into()));
    if object.status == Status::Done {
        object.version = take_id(rest)?;
        object.len = rest.try_get_u64_le().ok()?;
        for _ in 0..rest.try_get_u8().ok()? {
            object.placements.push(take_placement(rest)?);
        }
    }
    Some(object)
}

fn take_placement(rest: &mut &[u8]) -> Option<Placement> {
    let (id, site) = (take_id(rest)?, rest.try_get_u32_le().ok()?);
    let mut extents = SmallVec::new();
    for _ in 0..rest.try_get_u32_le().ok()? {
        let (addr, len) = take_pair(rest)?;
        extents.push(Extent { addr, len });
    }
    Some(Placement { id, site, extents })
}

fn take_id(rest: &mut &[u8]) -> Option<Id> {
    take_pair(rest).map(|(epoch, serial)| Id { epoch, serial })
}

fn take_pair(rest: &mut &[u8]) -> Option<(u64, u64)> {
    rest.try_get_u64_le().ok().zip(rest.try_get_u64_le().ok())
}

impl Deref for Objects {
    type Target = [Object];

    fn deref(&self) -> &[Object] {
        &self.0
    }
}

impl DerefMut for Objects {
    fn deref_mut(&mut self) -> &mut [Object] {
        &mut self.0
    }
}

impl FromIterator<Object> for Objects {
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        Self(objects.into_iter().collect())
    }
}

impl<'a> IntoIterator for &'a Objects {
    type Item = &'a Object;
    type IntoIter = std::slice::Iter<'a, Object>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn object() -> impl Strategy<Value = Object> {
        let id = || any::<(u64, u64)>().prop_map(|(epoch, serial)| Id { epoch, serial });
        let extent = any::<(u64, u64)>().prop_map(|(addr, len)| Extent { addr, len });
        let placement =
            (id(), any::<u32>(), vec(extent, 0..3)).prop_map(|(id, site, extents)| Placement {
                id,
                site,
                extents: extents.into(),
            });
        let found =
            (id(), any::<u64>(), vec(placement, 0..3)).prop_map(|(version, len, copies)| Object {
                status: Status::Done,
                version,
                len,
                placements: copies.into(),
            });
        prop_oneof![found, Just(Status::NotFound.into())]
    }

    proptest! {
        #[test]
        fn objects_come_back_whole_beside_a_field_of_a_later_release(objects in vec(object(), 0..8)) {
            let objects: Objects = objects.into_iter().collect();
            let mut bytes = objects.encode_to_vec();
            prop_assert_eq!(bytes.len(), objects.encoded_len());
            encoding::uint32::encode(2, &7, &mut bytes);
            prop_assert_eq!(Objects::decode(&bytes[..]).unwrap(), objects);
        }

        #[test]
        fn a_record_that_is_cut_short_is_an_error(object in object(), cut in any::<prop::sample::Index>()) {
            let whole = Objects(vec![object]).encode_to_vec();
            let mut records = Vec::<u8>::decode(&whole[..]).unwrap();
            prop_assume!(records.len() > 1);
            records.truncate(1 + cut.index(records.len() - 1));
            prop_assert!(Objects::decode(&records.encode_to_vec()[..]).is_err());
        }
    }
}
