use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use transfer_engine::{Access, Engine};

use crate::ledger::Ledger;
use crate::manifest::Holdings;
use crate::service::{Service, Standing};
use crate::{Config, Error};

/// Memory on loan to a store.
///
/// When it loses the master it keeps trying to join again, and then starts empty. Dropping it does
/// what [`shutdown`](Self::shutdown) does, in the background.
#[derive(Debug)]
pub struct Donor {
    ledger: Arc<Mutex<Ledger>>,
    standing: watch::Receiver<Standing>,
    stop: oneshot::Sender<()>,
}

impl Donor {
    /// Allocates memory on `engine` and lends it to the master at `master` (`host:port`). Returns
    /// once the master can place objects there. The memory is a segment with the engine's name.
    /// If it fails to join, the memory is withdrawn before it returns.
    ///
    /// The engine may serve a client too, but can lend to only one store, whose master then decides
    /// which link tokens it accepts. Shut the donor down before its engine.
    pub async fn start(engine: Engine, master: &str, config: Config) -> Result<Self, Error> {
        let memory = engine.allocate(config.capacity, Access::ReadWrite).await;
        let (report, standing) = watch::channel(Standing::Trying("it did not answer".into()));
        let (stop, stopped) = oneshot::channel();
        let service = Service::new(engine, memory.map_err(Error::Memory)?, master, report);
        let mut donor = Self {
            ledger: service.ledger(),
            standing,
            stop,
        };
        tokio::spawn(service.run(stopped));

        let is_decided = |standing: &Standing| !matches!(standing, Standing::Trying(_));
        // Whichever way the wait ends, the latest standing tells the outcome.
        let _ =
            tokio::time::timeout(config.join_timeout, donor.standing.wait_for(is_decided)).await;
        let standing = donor.standing.borrow().clone();
        match standing {
            Standing::Joined => Ok(donor),
            Standing::Trying(reason) | Standing::Refused(reason) => {
                donor.shutdown().await;
                Err(Error::Join {
                    address: master.into(),
                    reason,
                })
            }
        }
    }

    /// Whether its memory is part of a store at the moment.
    pub fn is_joined(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Joined)
    }

    /// What the master has committed here.
    pub fn holdings(&self) -> Holdings {
        self.ledger.lock().holdings()
    }

    /// Leaves the store and withdraws the memory. Objects with no other copy are lost.
    pub async fn shutdown(mut self) {
        drop(self.stop);
        while self.standing.changed().await.is_ok() {}
    }
}
