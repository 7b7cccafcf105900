//! Tenants' quotas: Mooncake's policy, where it is stored, and its routes.

mod connector;
pub(crate) mod format;
mod policy;
mod routes;
mod sync;
mod yaml;

pub use self::policy::QuotaPolicy;
pub(super) use self::{routes::routes, sync::QuotaSync};
