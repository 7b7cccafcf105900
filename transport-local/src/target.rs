//! The end whose memory is read. It hands regions over, and takes no part in the reads.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use te_auth::{Denial, Secret};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time,
};
use tracing::{debug, warn};
use transport_core::{BufferDescriptor, Error, Operation, Region, Result, provider::RegionTable};

use crate::{
    lease::Grant,
    tasks::Tasks,
    wire::{Address, Verdict, Wish},
};

/// Connections past this many are closed at once.
const MAX_CONNECTIONS: usize = 1024;
/// The limit on the secret's handshake and the wish together.
const WISH_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when the process is out of descriptors, and would again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Target {
    address: Address,
    secret: Option<Secret>,
    process: OwnedFd,
    room: Arc<Semaphore>,
    /// Every registered region, with a grant if peers may map it.
    regions: Mutex<RegionTable<Option<Grant>>>,
}

impl Target {
    pub(crate) fn start(
        address: Address,
        secret: Option<Secret>,
        tasks: &Tasks,
    ) -> io::Result<Arc<Self>> {
        let listener = address.listen()?;
        let target = Arc::new(Self::new(address, secret)?);
        tasks.spawn(target.clone().serve(listener, tasks.clone()));
        Ok(target)
    }

    pub(crate) fn new(address: Address, secret: Option<Secret>) -> io::Result<Self> {
        Ok(Self {
            address,
            secret,
            process: pidfd_open(getpid(), PidfdFlags::empty())?,
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            regions: Mutex::default(),
        })
    }

    pub(crate) fn add(&self, regions: &[Region]) -> Result<()> {
        let entry = |region: &Region| {
            let grant = is_mappable(region).then(Grant::new).transpose();
            let grant = grant.map_err(|cause| Error::io("offer shared memory", cause))?;
            Ok((region.clone(), grant))
        };
        let entries = regions.iter().map(entry).collect::<Result<Vec<_>>>()?;
        self.regions.lock().insert(entries)
    }

    /// Once this has returned, no read of `regions` that ends later succeeds.
    pub(crate) fn withdraw(&self, regions: &[Region]) -> Result<()> {
        let grants = self.regions.lock().remove(regions)?;
        grants.into_iter().flatten().for_each(Grant::withdraw);
        Ok(())
    }

    pub(crate) fn clear(&self) {
        *self.regions.lock() = RegionTable::default();
    }

    /// All that is offered, and the part of it that can be mapped.
    pub(crate) fn describe(&self) -> (Vec<BufferDescriptor>, Vec<Range<u64>>) {
        let table = self.regions.lock();
        let entries = table.by_age();
        let regions = || entries.iter().map(|&(region, _)| region);
        let mappable = regions().filter(|region| is_mappable(region));
        (
            regions().filter_map(BufferDescriptor::of).collect(),
            mappable.map(addresses).collect(),
        )
    }

    async fn serve(self: Arc<Self>, listener: UnixListener, tasks: Tasks) {
        loop {
            let mut stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    warn!(%error, "cannot accept on the same-host socket");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Ok(permit) = self.room.clone().try_acquire_owned() else {
                debug!("refused a connection past the limit of {MAX_CONNECTIONS}");
                continue;
            };
            let target = self.clone();
            tasks.spawn(async move {
                match time::timeout(WISH_TIMEOUT, target.answer(&mut stream)).await {
                    Ok(Ok(())) => {}
                    Ok(Err(te_auth::Error::Denied(denial))) => {
                        warn!("turned a connection to the same-host socket away: {denial}");
                    }
                    // Peers connect and leave just to learn whether they are on this host.
                    Ok(Err(error)) => debug!(%error, "a same-host connection ended"),
                    Err(_) => debug!("a same-host connection made no wish in time"),
                }
                drop(permit);
            });
        }
    }

    pub(crate) async fn answer(&self, stream: &mut UnixStream) -> Result<(), te_auth::Error> {
        let mut opening = [0; te_auth::OPENING.len()];
        stream.read_exact(&mut opening).await?;
        if opening == te_auth::OPENING {
            te_auth::answer(stream, self.secret.as_ref(), self.address.purpose()).await?;
            stream.read_exact(&mut opening).await?;
        } else if self.secret.is_some() {
            Verdict::Denied.send(stream)?;
            return Err(Denial::Missing.into());
        }
        if opening != Wish::OPENING {
            return Err(io::Error::other("it does not follow the protocol").into());
        }
        let Wish(wanted) = Wish::receive(stream).await?;

        let table = self.regions.lock();
        let granted = table
            .containing(wanted.start, 1)
            .and_then(|(region, grant)| {
                let (memory, lease) = (region.shared_file()?, grant.as_ref()?.readers_end());
                (addresses(region) == wanted).then(|| [memory, lease, self.process.as_fd()])
            });
        Ok(granted
            .map_or(Verdict::NotOffered, Verdict::Granted)
            .send(stream)?)
    }
}

fn is_mappable(region: &Region) -> bool {
    region.shared_file().is_some() && region.access().allows(Operation::Read)
}

fn addresses(region: &Region) -> Range<u64> {
    region.addr()..region.addr() + region.len() as u64
}

#[cfg(test)]
mod tests {
    use transport_core::Identity;

    use super::*;

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_and_one_that_ends_makes_room() {
        let address = Address::of(Identity::new("target").incarnation);
        let target = Target::start(address, None, &Tasks::new()).unwrap();
        target.room.forget_permits(MAX_CONNECTIONS - 1);

        let connect = || UnixStream::from_std(target.address.connect().unwrap()).unwrap();
        let (last, mut refused) = (connect(), connect());
        let (room, second) = (&target.room, Duration::from_secs(1));
        let read = time::timeout(second, refused.read(&mut [0])).await;
        assert_eq!((read.unwrap().unwrap(), room.available_permits()), (0, 0));

        drop(last);
        assert!(time::timeout(second, room.acquire()).await.is_ok());
    }
}
