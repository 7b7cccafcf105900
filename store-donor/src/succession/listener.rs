//! The predecessor's side.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use te_net::unix::{is_same_user, send_files};
use te_net::{Caller, Listener, Opening};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use transfer_engine::metadata::MasterAddress;
use transfer_engine::{Engine, Region};

use super::connection::{Connection, OPENING, PURPOSE, garbled};
use super::messages::{FilesReply, OfferedDisk, Released, Request, TakeoverOffer, VERSION};
use super::{TakeOverError, socket};
use crate::core::Core;

/// Enough for a successor to register a terabyte with its NICs.
const PREPARATION_TIMEOUT: Duration = Duration::from_secs(600);

/// What a running donor has for a successor.
#[derive(Debug)]
pub(crate) struct Predecessor {
    pub(crate) engine: Engine,
    pub(crate) memory: Region,
    pub(crate) master: MasterAddress,
    pub(crate) donor: u64,
    pub(crate) segment_name: String,
    pub(crate) core: Arc<Mutex<Core>>,
    /// When the core's clock started.
    pub(crate) started: Instant,
    pub(crate) disk: Option<OfferedDisk>,
    pub(crate) pauses: mpsc::Sender<Pause>,
}

/// Lets a [`Successor`](super::Successor) take a donor over, while it is [awaited](Self::accept).
#[derive(Debug)]
pub struct SuccessorListener {
    listener: Listener<UnixListener>,
    predecessor: Arc<Predecessor>,
    sockets: Arc<[OwnedFd]>,
}

/// The process that has taken a donor over.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replacement {
    /// Its id, unless it is in a namespace that this process cannot see.
    pub process: Option<i32>,
}

/// A successor that has caught up with the manifest, and waits for the donor to stop changing it.
#[derive(Debug)]
pub(crate) struct Pause {
    /// The id that the successor was offered.
    donor: u64,
    export: CoreExport,
    released: oneshot::Sender<()>,
}

/// The sending of the core to one successor.
#[derive(Debug)]
struct CoreExport {
    connection: Connection,
    core: Arc<Mutex<Core>>,
    started: Instant,
    _turn: OwnedSemaphorePermit,
}

impl SuccessorListener {
    pub(crate) fn bind(predecessor: Arc<Predecessor>, sockets: Vec<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            listener: socket::listen(&predecessor.master, predecessor.engine.admission())?,
            predecessor,
            sockets: sockets.into(),
        })
    }

    /// Returns once a successor has taken over. The donor then only lets its readers finish, which
    /// its [`shutdown`](crate::Donor::shutdown) waits for.
    ///
    /// Dropping this future turns away a successor, unless that is in the midst of the switch.
    pub async fn accept(self) -> Replacement {
        let (mut callers, turn) = (JoinSet::new(), Arc::new(Semaphore::new(1)));
        loop {
            tokio::select! {
                // It gets the memory for writing, so neither root nor the secret is enough.
                (stream, caller) = self.listener.accept() => if is_same_user(&stream) {
                    let predecessor = self.predecessor.clone();
                    callers.spawn(predecessor.serve(stream, caller, self.sockets.clone(), turn.clone()));
                },
                Some(Ok(served)) = callers.join_next() => match served {
                    Ok(Some(replacement)) => return replacement,
                    Ok(None) => {}
                    Err(error) => tracing::warn!(%error, "a take-over failed, so this node goes on"),
                },
            }
        }
    }
}

impl Predecessor {
    async fn serve(
        self: Arc<Self>,
        stream: UnixStream,
        caller: Caller,
        sockets: Arc<[OwnedFd]>,
        turn: Arc<Semaphore>,
    ) -> Result<Option<Replacement>, TakeOverError> {
        let process = stream.peer_cred()?.pid().filter(|&it| it > 0);
        let prepared = timeout(
            PREPARATION_TIMEOUT,
            self.prepare(Connection(stream), &caller, &sockets, turn),
        );
        let Some(export) = prepared.await.map_err(io::Error::from)?? else {
            return Ok(None);
        };
        let (released, is_released) = oneshot::channel();
        // The donor's task takes it from here, and logs what goes wrong.
        let _ = self
            .pauses
            .send(Pause {
                donor: self.donor,
                export,
                released,
            })
            .await;
        Ok(is_released.await.ok().map(|()| Replacement { process }))
    }

    /// Serves a caller until it asks for the pause. `None` if it is not to take over.
    async fn prepare(
        &self,
        mut connection: Connection,
        caller: &Caller,
        sockets: &[OwnedFd],
        turn: Arc<Semaphore>,
    ) -> Result<Option<CoreExport>, TakeOverError> {
        connection.answer(&self.offer()).await?;
        match caller.admit(&mut connection.0, PURPOSE).await {
            Ok(Opening {
                denial: Some(denial),
                ..
            })
            | Err(te_net::Error::Denied(denial)) => return Err(denial.into()),
            Ok(Opening { bytes, .. }) if bytes != OPENING => return Err(garbled().into()),
            Ok(_) => {}
            // A successor looks at every donor of the host, and hangs up on all but one.
            Err(te_net::Error::Io(_)) => return Ok(None),
        }
        if connection.next_of(&[Request::Files]).await.is_err() {
            return Ok(None);
        }

        let memory = self.memory.heritable_file();
        let memory = memory.ok_or("its host did not let it share its memory; see its log");
        let turn = turn
            .try_acquire_owned()
            .or(Err("another node is taking it over"));
        let (memory, turn) = match memory.and_then(|memory| Ok((memory, turn?))) {
            Ok(granted) => granted,
            Err(reason) => {
                let refusal = FilesReply {
                    refusal: Some(reason.to_owned()),
                    ..FilesReply::default()
                };
                return Ok(connection.answer(&refusal).await.map(|()| None)?);
            }
        };
        let peer_sockets = self.engine.peer_sockets()?;
        let reply = FilesReply {
            refusal: None,
            peer_sockets: peer_sockets.len() as u32,
            other_sockets: sockets.len() as u32,
        };
        let mut files = vec![memory];
        files.extend(peer_sockets.iter().chain(sockets).map(AsFd::as_fd));
        connection.answer(&reply).await?;
        send_files(&connection.0, Request::Files as u8, &files)?;

        tracing::info!("a successor is getting ready to take over");
        self.core.lock().start_export();
        let mut export = CoreExport {
            connection,
            core: self.core.clone(),
            started: self.started,
            _turn: turn,
        };
        export.send_changes_until(Request::Pause).await?;
        Ok(Some(export))
    }

    fn offer(&self) -> TakeoverOffer {
        TakeoverOffer {
            version: VERSION,
            donor: self.donor,
            address: self.engine.address().to_string(),
            engine_name: self.engine.name().to_owned(),
            segment_name: self.segment_name.clone(),
            incarnation: self.engine.incarnation().into(),
            memory: store_protocol::Extent {
                addr: self.memory.addr(),
                len: self.memory.len() as u64,
            },
            disk: self.disk.clone(),
            has_secret: self.engine.secret().is_some(),
        }
    }
}

impl Pause {
    /// Sends the last changes, and returns when the successor asks to be given everything.
    pub(crate) async fn finish_export(&mut self, donor: u64) -> io::Result<()> {
        if donor != self.donor {
            return Err(io::Error::other("this node has lost its disk; restart it"));
        }
        self.export.send_changes_until(Request::Release).await
    }

    /// Fails if the successor has gone since.
    pub(crate) fn check_waiting(&self) -> io::Result<()> {
        self.export.connection.check_waiting()
    }

    /// Makes the switch. If this fails, the successor has not heard of it and never will.
    pub(crate) async fn release(mut self, released: &Released) -> io::Result<()> {
        self.export.connection.answer(released).await?;
        let _ = self.released.send(());
        Ok(())
    }
}

impl CoreExport {
    async fn send_changes_until(&mut self, next: Request) -> io::Result<()> {
        while self.connection.next_of(&[Request::Changes, next]).await? != next {
            let changes = self.core.lock().export(self.started.elapsed());
            let changes = changes.ok_or_else(|| io::Error::other("the master wiped this node"))?;
            self.connection.answer(&changes).await?;
        }
        Ok(())
    }
}

impl Drop for CoreExport {
    fn drop(&mut self) {
        self.core.lock().end_export();
    }
}
