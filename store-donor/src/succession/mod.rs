//! A new process takes over a running donor's memory, manifest, disk and ports.
//!
//! The successor asks and the predecessor answers, over a Unix socket:
//!
//! | Request | The predecessor | The successor |
//! |---|---|---|
//! | | Makes its offer | Checks that against its own settings, and proves the secret |
//! | `Files` | Passes the memory and the listening sockets | Starts its engine, and registers the memory |
//! | `Changes`, repeated | Sends its manifest while it goes on serving | Catches up |
//! | `Pause` | Takes no more orders. Reads go on | Asks for the last `Changes` |
//! | `Release` | Ends its fetches, closes its disk, fences every writer, and passes on the prepared puts | Opens the disk and joins |
//!
//! The answer to `Release` is the switch. Before it the successor touches nothing, and whatever goes
//! wrong, the predecessor goes on. After it the predecessor only lets its readers finish.

mod connection;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod listener;
mod messages;
mod socket;
mod successor;

use std::io;

pub(crate) use self::listener::{Pause, Predecessor};
pub use self::listener::{Replacement, SuccessorListener};
pub(crate) use self::messages::{OfferedDisk, Released};
pub use self::successor::Successor;

/// Why a donor was not taken over. If one was running it still is, but after [`Lost`](Self::Lost).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TakeOverError {
    /// No donor of this master listens for a successor.
    #[error(
        "no node of the master {master} can be taken over here; it must run on this host, as this \
         user and with the master's address spelled the same, and one of an earlier release that \
         cannot hand over must be stopped and started instead"
    )]
    NotFound {
        /// The master's address as it was given, less any password.
        master: String,
    },

    /// The settings fit none of the donors that were found.
    #[error("{}; give the same settings, or restart it to change them", .0.join(", and "))]
    Mismatch(Vec<String>),

    /// The settings fit the donors at all of these addresses.
    #[error("the nodes at {} all fit; give the address of one to listen on", .0.join(" and "))]
    Ambiguous(Vec<String>),

    /// The donor cannot be taken over at the moment.
    #[error("the running node refuses: {0}")]
    Refused(String),

    /// The two do not share the cluster secret.
    #[error("the running node refuses: {0}")]
    Denied(#[from] te_net::Denial),

    /// The exchange with the donor broke off, or took too long.
    #[error("the exchange with the other node failed: {0}")]
    Io(#[from] io::Error),

    /// The successor's engine could not start, or could not use the memory.
    #[error(transparent)]
    Engine(#[from] transfer_engine::Error),

    /// The successor could not reach the master or read the disk.
    #[error(transparent)]
    Start(#[from] crate::Error),

    /// The disk could not be opened after the switch. The cost is that of a crash.
    #[error("the other node has ended, but its disk cannot be opened: {0}; start a new node")]
    Lost(io::Error),
}

impl From<te_net::Error> for TakeOverError {
    fn from(error: te_net::Error) -> Self {
        match error {
            te_net::Error::Io(error) => error.into(),
            te_net::Error::Denied(denial) => denial.into(),
        }
    }
}
