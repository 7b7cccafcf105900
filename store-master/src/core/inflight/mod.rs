//! The state of work that outlasts the event which began it. The handlers drive it.

mod barriers;
mod expiring;
mod fetches;
mod handover;
mod loads;
mod puts;
mod recovery;
mod repairs;
mod tasks;

pub(crate) use self::barriers::{Barriers, Continuation, Write, WrittenKey};
pub(crate) use self::expiring::Expiring;
pub(crate) use self::fetches::{FetchOutcome, Fetches, Fetching, Purpose};
pub(crate) use self::handover::{
    Destination, DestinationSearch, Handover, HandoverQueue, Handovers, Priority, SpillThrottle,
};
pub(crate) use self::loads::{Loading, Loads, LookupWait, WaitingLookup};
pub(crate) use self::puts::{Puts, Reservation, WaitingPut};
pub(crate) use self::recovery::Recovery;
pub(crate) use self::repairs::Repairs;
pub(crate) use self::tasks::{TaskJob, Tasks};
