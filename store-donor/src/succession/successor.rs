//! The successor's side.

use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, mem};

use store_protocol::limits::HANDSHAKE_TIMEOUT;
use store_protocol::{ClientInfo, dial_leader};
use te_net::Denial;
use te_net::unix::receive_files;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};
use transfer_engine::metadata::MasterAddress;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Memory, PeerAddress};

use super::connection::{Connection, OPENING, PURPOSE};
use super::messages::{FilesReply, Released, Request, TakeoverOffer, VERSION};
use super::{TakeOverError, socket};
use crate::core::{Changes, Core};
use crate::leaving::JoinState;
use crate::service::Service;
use crate::{Config, Donor, Error};

/// Callers of the peer port wait until the master has heard of the switch, for at most this long.
const PORT_TIMEOUT: Duration = Duration::from_secs(2);

/// A donor that is about to take a running one over, in that one's place and with all its objects.
///
/// Dropping it leaves the running one as it was.
#[derive(Debug)]
pub struct Successor {
    connection: Connection,
    offer: TakeoverOffer,
    master: MasterAddress,
    engine: Engine,
    memory: Buffer,
    sockets: Vec<OwnedFd>,
}

impl Successor {
    /// Finds the donor on this host that [listens](Donor::listen_for_successor) and has these
    /// settings, starts an engine on its address, and registers its memory. A port of 0 fits any.
    pub async fn prepare(
        mut engine: EngineConfig,
        master: &str,
        config: &Config,
    ) -> Result<Self, TakeOverError> {
        let master = master.parse().map_err(Error::Address)?;
        let (mut connection, offer) = find(&master, &engine, config).await?;
        match (offer.has_secret, &engine.secret) {
            (true, None) => return Err(Denial::Missing.into()),
            (false, Some(_)) => return Err(Denial::Unexpected.into()),
            (_, secret) => {
                let proof = te_net::auth::introduce(&mut connection.0, secret.as_ref(), PURPOSE);
                (timeout(HANDSHAKE_TIMEOUT, proof).await).map_err(io::Error::from)??;
            }
        }
        connection.0.write_all(&OPENING).await?;
        let reply: FilesReply = connection.ask(Request::Files).await?;
        if let Some(reason) = reply.refusal {
            return Err(TakeOverError::Refused(reason));
        }
        let files = timeout(HANDSHAKE_TIMEOUT, receive_files(&connection.0)).await;
        let (_, mut files) = files.map_err(io::Error::from)??;
        let (peer_sockets, others) = (reply.peer_sockets as usize, reply.other_sockets as usize);
        if files.len() != 1 + peer_sockets + others {
            return Err(io::Error::other("its files did not arrive; check `ulimit -n`").into());
        }

        let memory = Memory::inherit(files.remove(0), offer.memory.addr, config.capacity);
        let memory = memory.map_err(transfer_engine::Error::from)?;
        if let Some(size) = config.reserved_pages
            && memory.reserved_pages() != Some(size)
        {
            let mismatch = format!(
                "the node at {} has no reserved pages of {size}",
                offer.address
            );
            return Err(TakeOverError::Mismatch(vec![mismatch]));
        }
        let sockets = files.split_off(peer_sockets);
        engine.advertised_host = offer.host();
        engine.name = engine.name.map(|_| offer.engine_name.clone());
        let engine = Engine::start_as_successor(engine, files).await?;
        let memory = memory.spread(&engine.numa_nodes());
        let memory = Buffer::new(
            memory.map_err(transfer_engine::Error::from)?,
            Access::ReadWrite,
        );
        engine.register(&[memory.region().clone()]).await?;
        Ok(Self {
            connection,
            offer,
            master,
            engine,
            memory,
            sockets,
        })
    }

    /// The engine, which answers nobody before the switch.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Takes the sockets that the running donor's program has passed along.
    pub fn take_sockets(&mut self) -> Vec<OwnedFd> {
        mem::take(&mut self.sockets)
    }

    /// Copies the manifest, makes the switch, and has the engine take the other one's place.
    ///
    /// Dropping this future in the midst of the switch loses the objects, as a crash would.
    pub async fn take_over(mut self) -> Result<Donor, TakeOverError> {
        let preview = match &self.offer.disk {
            Some(disk) => {
                let preview = disk.preview(self.offer.donor).await;
                Some(preview.map_err(Error::disk(disk.subfolder()))?)
            }
            None => None,
        };
        let (mut core, started) = (Core::succeeding(self.offer.incarnation), Instant::now());
        self.catch_up(&mut core, started).await?;
        self.reach_master().await?;
        self.catch_up(&mut core, started).await?;

        let paused = Instant::now();
        self.connection.request(Request::Pause).await?;
        self.catch_up(&mut core, started).await?;
        let Released { prepared, seals } = self.connection.ask(Request::Release).await?;
        for put in prepared {
            core.prepare(started.elapsed(), put);
        }
        core.take_seals(&seals);
        let disk = match preview {
            Some(preview) => Some(preview.open().await.map_err(TakeOverError::Lost)?),
            None => None,
        };
        let copies = core.usage().copies;
        let (engine, name) = (self.engine.clone(), self.offer.segment_name);
        let mut service = Service::new(engine, name, self.memory, self.master);
        service.inherit(self.offer.donor, core, started, disk);
        let donor = Donor::spawn(service, true);
        let is_heard = |it: &JoinState| matches!(it, JoinState::Joining | JoinState::Joined);
        let _ = timeout(PORT_TIMEOUT, donor.service.wait_for(is_heard)).await;
        self.engine.take_over();
        tracing::info!(copies, pause = ?paused.elapsed(), "took over");
        Ok(donor)
    }

    async fn catch_up(&mut self, core: &mut Core, started: Instant) -> io::Result<()> {
        loop {
            let changes: Changes = self.connection.ask(Request::Changes).await?;
            if core.import(started.elapsed(), changes) {
                return Ok(());
            }
        }
    }

    /// A release that the master refuses must fail while the running donor can still go on.
    async fn reach_master(&self) -> Result<(), Error> {
        let dialled = dial_leader(&self.master, self.engine.secret(), ClientInfo::default()).await;
        dialled.map(drop).map_err(|error| Error::Join {
            address: self.master.to_string(),
            reason: error.to_string(),
        })
    }
}

async fn find(
    master: &MasterAddress,
    engine: &EngineConfig,
    config: &Config,
) -> Result<(Connection, TakeoverOffer), TakeOverError> {
    // The donor's host is as it was given, or as it was settled. With no master, only the first fits.
    let mut settled = engine.clone();
    settled.start_timeout = Duration::ZERO;
    let _ = settled.settle(Some(master)).await;
    let (mut fitting, mut mismatches) = (Vec::new(), Vec::new());
    for mut connection in socket::connect_to_all(master).into_iter().map(Connection) {
        let Ok(Ok(offer)) = timeout(HANDSHAKE_TIMEOUT, connection.receive::<TakeoverOffer>()).await
        else {
            mismatches.push("a node does not answer".to_owned());
            continue;
        };
        match (offer.check(engine, config)).or_else(|_| offer.check(&settled, config)) {
            Ok(()) => fitting.push((connection, offer)),
            Err(mismatch) => mismatches.push(format!("the node at {} {mismatch}", offer.address)),
        }
    }
    match fitting.len() {
        1 => Ok(fitting.remove(0)),
        0 if mismatches.is_empty() => Err(TakeOverError::NotFound {
            master: master.to_string(),
        }),
        0 => Err(TakeOverError::Mismatch(mismatches)),
        _ => {
            let addresses = fitting.into_iter().map(|(_, offer)| offer.address);
            Err(TakeOverError::Ambiguous(addresses.collect()))
        }
    }
}

impl TakeoverOffer {
    fn host(&self) -> Option<String> {
        Some(self.address.parse::<PeerAddress>().ok()?.host().to_owned())
    }

    /// Says what the donor has that a successor with these settings would not keep.
    fn check(&self, engine: &EngineConfig, config: &Config) -> Result<(), String> {
        let listen = PeerAddress::new(engine.host(), engine.listen.port());
        let fits =
            |it: PeerAddress| it.host() == listen.host() && [0, it.port()].contains(&listen.port());
        let name = engine.name.as_ref().unwrap_or(&self.address);
        if self.version != VERSION {
            return Err(format!(
                "hands over in the format {} of another release",
                self.version
            ));
        } else if !self.address.parse().is_ok_and(fits) {
            return Err(format!("does not listen on {listen}"));
        } else if *name != self.engine_name {
            return Err(format!("is named {:?}", self.engine_name));
        } else if *config.name.as_ref().unwrap_or(name) != self.segment_name {
            return Err(format!("lends the segment {:?}", self.segment_name));
        } else if config.capacity as u64 != self.memory.len {
            return Err(format!("has a capacity of {} bytes", self.memory.len));
        }
        match (&self.disk, &config.disk) {
            (None, None) => Ok(()),
            (Some(disk), None) if disk.is_granted => Ok(()),
            (None, Some(_)) => Err("has no disk".to_owned()),
            (Some(disk), wanted) => {
                let (folder, capacity) = (disk.subfolder(), disk.capacity);
                let is_same = wanted.as_ref().is_some_and(|it| {
                    it.folder.canonicalize().ok().as_deref() == folder.parent()
                        && it.capacity == capacity
                        && it.max_objects.map(u64::from) == disk.max_objects
                });
                let mismatch = || format!("has a disk of {capacity} bytes in {folder:?}");
                is_same.then_some(()).ok_or_else(mismatch)
            }
        }
    }
}
