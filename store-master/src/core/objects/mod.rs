//! The index of objects, and the tables that are kept beside it.

mod changes;
mod groups;
mod index;
mod key_store;
mod pins;
mod slot_list;
mod tenants;
mod upserts;

pub(crate) use self::changes::{Announced, Change, ChangeFeed, Medium, Subject};
pub(crate) use self::groups::{GroupId, Groups};
pub(crate) use self::index::{
    Hashed, Index, Item, Object, Phase, Replica, Replicas, STEP_SLOTS, status_of,
};
pub(crate) use self::pins::{Pin, SoftPins, pin_of};
pub(crate) use self::slot_list::SlotList;
pub(crate) use self::tenants::{Key, TenantId, Tenants};
pub(crate) use self::upserts::{InPlaceUpserts, UpsertPhase};
