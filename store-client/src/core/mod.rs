//! The client's decisions, with no I/O and no clock.
//!
//! A [`Get`] or a [`Put`] yields [`Action`]s and takes what came of them. The [`Link`] says when to
//! dial the master, and how long a call waits for it. Every `now` counts from the client's start and
//! never goes back.

#![allow(unreachable_pub, reason = "public only to the simulation")]

pub(crate) mod answers;
mod faults;
mod get;
mod link;
pub(crate) mod parts;
mod put;
mod round;

pub use self::get::{Distance, Get, Target};
pub use self::link::{Duty, Expiry, Link, Need, Wait};
pub use self::put::Put;
pub use self::round::{Action, Hold, Suspects, Suspicion, Transfer};
