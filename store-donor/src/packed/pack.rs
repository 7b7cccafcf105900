//! Values as a few bytes. The form is never stored or sent, so it has no tags and no version.

use std::ops::Range;

use store_protocol::{Commit, Extent, Id, PinAndGroup, TenantKey};

/// A value that a [`PackedMap`](super::PackedMap) can hold. It need not pack what its `id` tells.
pub(crate) trait Pack {
    fn pack(&self, id: Id, packer: &mut Packer<'_>);

    fn unpack(id: Id, unpacker: &mut Unpacker<'_>) -> Self;
}

pub(crate) struct Packer<'a>(pub(super) &'a mut Vec<u8>);

/// Takes out what a [`Packer`] has put in, in the same order.
pub(crate) struct Unpacker<'a>(pub(super) &'a [u8]);

impl Packer<'_> {
    /// Seven bits to a byte, whose highest says that more follow.
    pub(crate) fn number(&mut self, mut number: u64) -> &mut Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64).0.extend_from_slice(bytes);
        self
    }

    pub(crate) fn extents(&mut self, extents: &[Extent]) -> &mut Self {
        self.number(extents.len() as u64);
        (extents.iter()).fold(self, |packer, it| packer.number(it.addr).number(it.len))
    }
}

impl<'a> Unpacker<'a> {
    pub(crate) fn number(&mut self) -> u64 {
        let (mut number, mut shift) = (0, 0);
        while let &[byte, ref rest @ ..] = self.0 {
            self.0 = rest;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
            shift += 7;
        }
        number
    }

    pub(crate) fn bytes(&mut self) -> &'a [u8] {
        let len = self.number() as usize;
        let bytes;
        (bytes, self.0) = self.0.split_at(len);
        bytes
    }

    pub(crate) fn extents(&mut self) -> Vec<Extent> {
        let count = self.number();
        let extent = |_| Extent {
            addr: self.number(),
            len: self.number(),
        };
        (0..count).map(extent).collect()
    }
}

impl Pack for Range<u64> {
    fn pack(&self, _: Id, packer: &mut Packer<'_>) {
        packer.number(self.start).number(self.end - self.start);
    }

    fn unpack(_: Id, unpacker: &mut Unpacker<'_>) -> Self {
        let start = unpacker.number();
        start..start + unpacker.number()
    }
}

const IS_ON_DISK: u64 = 1;
const HAS_PIN_AND_GROUP: u64 = 2;
const HAS_TENANT_KEY: u64 = 4;

/// Its id is its placement, from which its version mostly differs in a few low bits.
impl Pack for Commit {
    fn pack(&self, id: Id, packer: &mut Packer<'_>) {
        let Self {
            placement: _,
            key,
            version,
            len,
            extents,
            replicas,
            pin_and_group,
            is_on_disk,
            tenant_key,
        } = self;
        let flags = (u64::from(*is_on_disk) * IS_ON_DISK)
            | (u64::from(pin_and_group.is_some()) * HAS_PIN_AND_GROUP)
            | (u64::from(tenant_key.is_some()) * HAS_TENANT_KEY);
        packer.number(flags).bytes(key);
        packer.number(version.epoch ^ id.epoch);
        packer.number(version.serial ^ id.serial);
        packer.number(*len).extents(extents);
        packer.number((*replicas).into());
        if let Some(it) = pin_and_group {
            packer.number(it.pinning as u64).number(it.soft_pin_micros);
            packer.bytes(&it.group);
        }
        if let Some(it) = tenant_key {
            packer.bytes(it.tenant.as_bytes()).bytes(&it.key);
        }
    }

    fn unpack(id: Id, unpacker: &mut Unpacker<'_>) -> Self {
        let flags = unpacker.number();
        Self {
            placement: id,
            key: unpacker.bytes().to_vec().into(),
            version: Id {
                epoch: unpacker.number() ^ id.epoch,
                serial: unpacker.number() ^ id.serial,
            },
            len: unpacker.number(),
            extents: unpacker.extents(),
            replicas: unpacker.number() as u32,
            pin_and_group: (flags & HAS_PIN_AND_GROUP != 0).then(|| {
                Box::new(PinAndGroup {
                    pinning: unpacker.number() as i32,
                    soft_pin_micros: unpacker.number(),
                    group: unpacker.bytes().to_vec(),
                })
            }),
            is_on_disk: flags & IS_ON_DISK != 0,
            tenant_key: (flags & HAS_TENANT_KEY != 0).then(|| {
                Box::new(TenantKey {
                    tenant: String::from_utf8_lossy(unpacker.bytes()).into_owned(),
                    key: unpacker.bytes().to_vec(),
                })
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_commit_comes_back_as_it_was(
            ids: [(u64, u64); 2],
            key: Vec<u8>,
            (len, replicas, is_on_disk) in any::<(u64, u32, bool)>(),
            extents: Vec<(u64, u64)>,
            pin_and_group: Option<(i32, u64, Vec<u8>)>,
            tenant_key: Option<(String, Vec<u8>)>,
        ) {
            let [placement, version] = ids.map(|(epoch, serial)| Id { epoch, serial });
            let commit = Commit {
                placement,
                key: key.into(),
                version,
                len,
                extents: extents.into_iter().map(|(addr, len)| Extent { addr, len }).collect(),
                replicas,
                pin_and_group: pin_and_group.map(|(pinning, soft_pin_micros, group)| {
                    Box::new(PinAndGroup { pinning, soft_pin_micros, group })
                }),
                is_on_disk,
                tenant_key: tenant_key.map(|(tenant, key)| Box::new(TenantKey { tenant, key })),
            };
            let mut bytes = Vec::new();
            commit.pack(placement, &mut Packer(&mut bytes));
            prop_assert_eq!(Commit::unpack(placement, &mut Unpacker(&bytes)), commit);
        }
    }
}
