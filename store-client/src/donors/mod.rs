//! The donors as the client sees them: a route to each, and the transfers over it.

mod routes;
mod transfers;

pub(crate) use self::routes::{Route, Routes};
pub(crate) use self::transfers::{DonorResults, TransferPlan, Transfers};
