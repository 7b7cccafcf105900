//! Carries out what the [core](crate::core) decides for a get or a put.

mod cache_fill;
pub(crate) mod get;
mod local_copies;
pub(crate) mod put;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use store_protocol::{Call, Reply};
use tokio::time::sleep;

use crate::core::{HoldTiming, Unhealthy};
use crate::donors::{DonorResults, Route, TransferPlan, Transfers};
use crate::master::CallHandle;
use crate::shared::Shared;
use crate::{Error, Result};

/// The I/O that gets and puts have in common. Dropping it cancels its transfers and releases its hold.
struct Driver {
    client: Arc<Shared>,
    /// One for each site of the latest answer.
    routes: Vec<Arc<Route>>,
    transfers: Transfers,
    /// The latest call, and so its guard or reservation.
    handle: Option<CallHandle>,
}

impl Driver {
    fn new(client: Arc<Shared>) -> Self {
        Self {
            client,
            routes: Vec::new(),
            transfers: Transfers::default(),
            handle: None,
        }
    }

    fn now(&self) -> Duration {
        self.client.master.now()
    }

    async fn call(&mut self, call: Call) -> Result<(Reply, HoldTiming)> {
        let master = &self.client.master;
        let (reply, handle) = match call {
            Call::PutEnd(_) => {
                let mut reservation = self.handle.take().ok_or(Error::Lapsed)?;
                reservation.pass_on();
                master.end_put(&reservation, call).await?
            }
            _ => master.call(call).await?,
        };
        Ok((reply, self.handle.insert(handle).hold))
    }

    fn submit(&self, plan: TransferPlan<'_>) -> Transfers {
        let hold = self.handle.as_ref().map(|it| it.hold).unwrap_or_default();
        plan.submit(&self.client.runtime, hold.stall_timeout)
    }

    fn renew(&self) {
        self.handle.iter().for_each(CallHandle::renew);
    }

    fn release(&mut self) {
        self.handle = None;
    }

    fn mark_unhealthy(&self, site: usize, health: Unhealthy) {
        let route = &self.routes[site];
        self.client.routes.mark_unhealthy(route, health);
    }

    /// The next transfers to end, unless it is `until` first.
    async fn wait(&mut self, until: Duration) -> Option<DonorResults> {
        let left = until.saturating_sub(self.now());
        tokio::select! {
            biased;
            Some(results) = self.transfers.next() => Some(results),
            () = sleep(left) => None,
        }
    }
}
