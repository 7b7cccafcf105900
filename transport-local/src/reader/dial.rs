use std::{ops::Range, time::Duration};

use te_auth::{Denial, Secret};
use tokio::net::UnixStream;
use transport_core::{Error, Protocol, Remote, Result};

use super::mapping::Mapping;
use crate::wire::{Address, Verdict, Wish};

/// Asks one peer for its regions, and words the errors.
#[derive(Debug)]
pub(super) struct Dialer {
    peer: String,
    address: Address,
    secret: Option<Secret>,
}

impl Dialer {
    /// Fails unless the peer's socket is within reach. No host name or address says that as surely.
    pub(super) fn find(remote: &Remote, secret: Option<Secret>) -> Result<Self> {
        let peer = remote.descriptor.name.clone();
        let lack = |reason| Error::Unsupported {
            protocol: Protocol::Local,
            reason,
        };
        if remote.token.is_some() {
            return Err(lack("a mapping cannot be fenced".to_owned()));
        }
        let incarnation = remote.descriptor.incarnation;
        let incarnation = incarnation.filter(|_| remote.descriptor.offers(Protocol::Local));
        let address = incarnation.map(Address::of);
        let address = address.ok_or_else(|| lack(format!("{peer} does not offer it")))?;
        address.connect().map_err(|cause| {
            lack(format!(
                "{peer} is on another host or in another network namespace: {cause}"
            ))
        })?;
        Ok(Self {
            peer,
            address,
            secret,
        })
    }

    /// It sets no deadline.
    pub(super) async fn fetch(&self, region: &Range<u64>) -> Result<Mapping> {
        let peer = self.peer.clone();
        match self.exchange(region).await {
            Ok(Some(mapping)) => Ok(mapping),
            Ok(None) => Err(Error::OutOfRange {
                addr: region.start,
                len: region.end - region.start,
            }),
            Err(te_auth::Error::Denied(denial)) => {
                let reason = denial.to_string();
                Err(Error::Denied { peer, reason })
            }
            Err(te_auth::Error::Io(cause)) => {
                let reason = format!("its memory cannot be mapped: {cause}");
                Err(Error::Unreachable { peer, reason })
            }
        }
    }

    async fn exchange(&self, region: &Range<u64>) -> Result<Option<Mapping>, te_auth::Error> {
        let mut stream = self.address.connect().and_then(UnixStream::from_std)?;
        te_auth::introduce(&mut stream, self.secret.as_ref(), self.address.purpose()).await?;
        Wish(region.clone()).send(&mut stream).await?;
        match Verdict::receive(&stream).await? {
            Verdict::Granted(files) => Ok(Some(Mapping::new(&self.peer, region.clone(), files)?)),
            Verdict::NotOffered => Ok(None),
            Verdict::Denied => Err(Denial::Missing.into()),
        }
    }

    pub(super) fn timed_out(&self, after: Duration) -> Error {
        let peer = self.peer.clone();
        Error::TimedOut { peer, after }
    }
}
