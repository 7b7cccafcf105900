//! Follows each device's port, and brings back a device that is lost.

use std::{sync::Arc, time::Duration};

use tokio::time;
use transport_core::{Error, Result};

use crate::{
    device::{Device, Loss},
    nic::Nic,
    node::Node,
};

/// How often a device is asked for its events.
const EVENT_INTERVAL: Duration = Duration::from_millis(100);
/// The pause between tries to open a lost device doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Node {
    /// Looks after the NIC at `index` until shutdown.
    pub(crate) async fn watch(self: &Arc<Self>, index: usize) -> Result<()> {
        let device = &self.nics[index].device;
        while self.outlasts(EVENT_INTERVAL).await {
            let has_changed = device.has_port_changed();
            if let Some(loss) = device.loss() {
                self.recover(index, loss).await?;
            } else if has_changed {
                (self.blocking(move |node| node.check_port(&node.nics[index]))).await?;
            }
        }
        Ok(())
    }

    /// Reads a port again, which blocks.
    pub(crate) fn check_port(&self, nic: &Nic) {
        if nic.read_port(&self.config) {
            let (device, gid) = (nic.name(), nic.descriptor().gid);
            match nic.outage() {
                Some(reason) => tracing::warn!(device, reason, "an RDMA port is down"),
                None => {
                    tracing::info!(device, gid, "an RDMA port is up");
                    self.preferences.note_port_up(device, self.config.port);
                    self.descriptor_changes.send_replace(());
                }
            }
            self.review_paths();
        }
    }

    /// Waits for `pause`, and returns whether the node is still running.
    pub(crate) async fn outlasts(&self, pause: Duration) -> bool {
        (time::timeout(pause, self.closing.cancelled()).await).is_err()
    }

    async fn recover(self: &Arc<Self>, index: usize, loss: Loss) -> Result<()> {
        let (nic, reason) = (&self.nics[index], loss.reason);
        let device = nic.name();
        tracing::error!(
            device,
            reason,
            "an RDMA device is lost until it can be opened again"
        );
        let _counted = nic.metrics.count_loss();
        (self.blocking(move |node| node.let_go_of(index, reason))).await?;

        let (mut pause, mut last_error) = (EVENT_INTERVAL, String::new());
        while self.outlasts(pause).await {
            let loss = loss.clone();
            match self.blocking(move |node| node.reopen(index, &loss)).await? {
                Ok(()) => {
                    tracing::warn!(device, "an RDMA device is back, with new keys");
                    break;
                }
                Err(error) if error.to_string() != last_error => {
                    tracing::warn!(device, %error, "an RDMA device is not back yet");
                    last_error = error.to_string();
                }
                Err(_) => {}
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        Ok(())
    }

    /// Gives up all that was made on a device. Some drivers finish a reset only after that.
    fn let_go_of(&self, index: usize, reason: &'static str) {
        let nic = &self.nics[index];
        nic.device.close(reason);
        self.check_port(nic);
        self.acceptor.review(self);
        if let Err(error) = self.registry.register_again(index) {
            tracing::warn!(%error, "memory stays registered on a lost RDMA device");
        }
    }

    /// No connection is made until every region has its new keys, so a peer whose key is refused
    /// finds the right one in the descriptor.
    fn reopen(&self, index: usize, loss: &Loss) -> Result<()> {
        let nic = &self.nics[index];
        let failed = |cause| Error::io("open it", cause);
        let device = (loss.reopen)().map_err(failed)?;
        (nic.device.open(device).map_err(failed))
            .and_then(|()| self.registry.register_again(index))
            .inspect_err(|_| self.let_go_of(index, loss.reason))?;
        nic.device.resume();
        self.check_port(nic);
        Ok(())
    }
}
