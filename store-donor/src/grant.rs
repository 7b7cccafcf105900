//! The disk that a master gives to a donor that has none of its own.

use std::fs;
use std::path::Path;
use std::time::Duration;

use store_protocol::{ClientInfo, DiskGrant, dial_leader};
use te_net::auth::Secret;
use tokio::time::{sleep, timeout};
use transfer_engine::metadata::MasterAddress;

use crate::service::REDIAL_PAUSE;
use crate::{Config, DiskConfig, Error};

impl Config {
    /// Takes the disk that `master` gives, if it gives one and this has none.
    pub(crate) async fn take_granted_disk(
        &mut self,
        master: &MasterAddress,
        secret: Option<&Secret>,
    ) -> Result<(), Error> {
        if self.disk.is_none() && self.takes_granted_disk {
            let grant = ask(master, secret, self.join_timeout).await;
            let grant = grant.map_err(|reason| Error::Join {
                address: master.to_string(),
                reason,
            })?;
            self.disk = grant.map(disk_of).transpose()?;
        }
        Ok(())
    }
}

/// The error says how the last attempt ended.
async fn ask(
    master: &MasterAddress,
    secret: Option<&Secret>,
    limit: Duration,
) -> Result<Option<DiskGrant>, String> {
    let mut reason = "it did not answer".to_owned();
    let attempts = async {
        loop {
            match dial_leader(master, secret, ClientInfo::default()).await {
                Ok((_, _, welcome, _)) => return Ok(welcome.disk),
                Err(error) if error.is_permanent() => return Err(error.to_string()),
                Err(error) => reason = error.to_string(),
            }
            sleep(REDIAL_PAUSE).await;
        }
    };
    timeout(limit, attempts).await.unwrap_or(Err(reason))
}

/// Each host has a folder of its own: on many shared file systems, a lock binds only its host.
fn disk_of(grant: DiskGrant) -> Result<DiskConfig, Error> {
    let host = fs::read_to_string("/proc/sys/kernel/hostname");
    let host = host.map_err(Error::disk(&grant.folder))?;
    let name = format!("host-{}", host.trim().replace('/', "_"));
    let mut disk = DiskConfig::fitted(Path::new(&grant.folder).join(name));
    let limit = grant.disk_bytes.map(DiskConfig::capacity_within);
    disk.capacity = disk.capacity.min(limit.unwrap_or(u64::MAX));
    (disk.is_granted, disk.pool_bytes) = (true, grant.total_bytes);
    Ok(disk)
}
