//! Copies that a donor is told of while their bytes are still on the way.
//!
//! Their writer *seals* them once all have landed, by writing [`SEAL`] into a byte that the master
//! names. So the donor can tell, with no master, whether they are whole.

use crate::{Commit, Inheritance, Keys, Objects, TenantKey};

/// What a seal's byte holds once its put has landed. Until then it is zero.
pub const SEAL: u8 = 1;

/// The copies of one put on one donor, packed so that they cost no allocation each.
///
/// They enter the manifest when the master [confirms](crate::Orders::confirms) them, or when the
/// donor has lost that master and finds them sealed.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Prepare {
    /// The position of their byte among the donor's [seals](crate::Join::seals).
    #[prost(uint32, tag = "1")]
    pub seal: u32,
    /// The name of their tenant, which is empty for the default one.
    #[prost(string, tag = "2")]
    pub tenant: String,
    /// Their keys.
    #[prost(message, required, tag = "3")]
    pub keys: Keys,
    /// One for each key, with only its placement on this donor.
    #[prost(message, required, tag = "4")]
    pub objects: Objects,
    /// How many copies each object should have.
    #[prost(uint32, tag = "5")]
    pub replicas: u32,
    /// The pins and groups of the objects that have either, in the order of the keys.
    #[prost(message, repeated, tag = "6")]
    pub pins_and_groups: Vec<Inheritance>,
}

impl Prepare {
    /// What a manifest is to say of each copy.
    pub fn commits(&self) -> impl Iterator<Item = Commit> {
        let mut pins_and_groups = self.pins_and_groups.iter().peekable();
        let objects = (0..).zip(self.keys.iter()).zip(&self.objects);
        objects.filter_map(move |((at, key), object)| {
            let pin_and_group = pins_and_groups.next_if(|it| it.at == at);
            let placement = object.placements.first()?;
            let mut commit = Commit {
                placement: placement.id,
                version: object.version,
                len: object.len,
                extents: placement.extents.to_vec(),
                replicas: self.replicas,
                pin_and_group: pin_and_group.map(|it| it.pin_and_group.clone().into()),
                ..Commit::default()
            };
            if self.tenant.is_empty() {
                commit.key = self.keys.share(key);
            } else {
                let (tenant, key) = (self.tenant.clone(), key.to_vec());
                commit.tenant_key = Some(Box::new(TenantKey { tenant, key }));
            }
            Some(commit)
        })
    }
}
