//! The client's decisions, with no I/O and no clock.
//!
//! A [`Get`] or a [`Put`] yields [`Action`]s and takes what came of them. The [`FailureDetector`]
//! says when to dial the master, and how long a call waits for it. Every `now` counts from the
//! client's start and never goes back.

#![allow(unreachable_pub, reason = "public only to the simulation")]

mod detector;
mod faults;
mod get;
pub(crate) mod parts;
mod put;
pub(crate) mod replies;
mod round;

pub use self::detector::{CallKind, CallTimer, DetectorAction, Expiry, FailureDetector};
pub use self::get::{Distance, Get, ReadTarget};
pub use self::put::{Put, Seal};
pub use self::round::{Action, HoldTiming, Transfer, Unhealthy, UnhealthyDonors};
