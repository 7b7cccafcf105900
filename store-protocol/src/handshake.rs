//! The start of a connection: who is there, and which version they speak.

use std::io;
use std::time::Duration;

use te_net::{Denial, Opening, auth::Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connection::split;
use crate::limits::{HANDSHAKE_TIMEOUT, MAX_HELLO_BYTES};
use crate::{
    Call, ConnectionError, FromMaster, Reason, Receiver, Refusal, Reply, Sender, Tenant, ToMaster,
    mooncake,
};

const MAGIC: [u8; 8] = *b"\x89kvstore";

/// What proofs of the cluster secret are for on this port. They come before the magic bytes.
const PURPOSE: &str = "store";

/// The one version of the protocol that this build speaks. It rises with any change that the other
/// end must understand, so no message says what its sender is capable of.
pub const VERSION: u32 = 4;

/// Shaped as HTTP so that curl and browsers show it too.
const FOREIGN_REFUSAL: &[u8] = b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n\
    This is the RPC port of a kvferry store master. It serves kvferry's clients and donors, \
    not HTTP and not Mooncake's store.\n";

/// The first call on a connection. Its versions keep their tags for good, so that any two releases
/// can tell each other which is the older.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Hello {
    /// The oldest protocol version that the caller speaks.
    #[prost(uint32, tag = "1")]
    pub oldest: u32,
    /// The newest.
    #[prost(uint32, tag = "2")]
    pub newest: u32,
    /// Who is calling.
    #[prost(message, required, tag = "3")]
    pub caller: Caller,
}

/// What holds for all the calls of a client's connection. A donor leaves it empty.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Caller {
    /// The name of the [`Tenant`] whose keys it uses. Empty for the default one.
    #[prost(string, tag = "1")]
    pub tenant: String,
    /// The `host:port` of the engine whose memory, or else whose host's, is its own.
    #[prost(string, tag = "2")]
    pub home: String,
}

impl Caller {
    /// A client of `tenant`.
    pub fn new(tenant: &Tenant, home: impl ToString) -> Self {
        Self {
            tenant: tenant.wire_name().into(),
            home: home.to_string(),
        }
    }
}

/// The answer to [`Hello`], with the master's timers.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Welcome {
    /// The length of a read guard.
    #[prost(uint64, tag = "2")]
    pub guard_micros: u64,
    /// How often a guard or reservation that is in use should be renewed.
    #[prost(uint64, tag = "3")]
    pub renew_micros: u64,
    /// The silence after which a donor and the master give each other up.
    #[prost(uint64, tag = "4")]
    pub silence_micros: u64,
    /// Whether calls wait until it has rebuilt its index.
    #[prost(bool, tag = "6")]
    pub is_rebuilding: bool,
    /// Whether a full disk may drop objects, as a donor that leaves with no master has to know.
    #[prost(bool, tag = "7")]
    pub evicts_from_disk: bool,
    /// For a donor that has no disk of its own.
    #[prost(message, optional, tag = "37")]
    pub disk: Option<DiskGrant>,
}

/// Where the donors that have no disk of their own get one when they start.
#[derive(Clone, PartialEq, Eq, prost::Message)]
#[non_exhaustive]
pub struct DiskGrant {
    /// A path on each donor's host, under which that host takes a folder.
    #[prost(string, tag = "1")]
    pub folder: String,
    /// The most that the files of one disk take.
    #[prost(uint64, optional, tag = "2")]
    pub disk_bytes: Option<u64>,
    /// The most that all the disks under `folder` take.
    #[prost(uint64, optional, tag = "3")]
    pub total_bytes: Option<u64>,
}

impl DiskGrant {
    /// Disks under `folder`, which take what their file system can spare.
    pub fn new(folder: impl Into<String>) -> Self {
        Self {
            folder: folder.into(),
            ..Self::default()
        }
    }
}

impl Welcome {
    /// How often to send a [`Heartbeat`](crate::Heartbeat).
    pub fn heartbeat_interval(&self) -> Duration {
        let quarter = Duration::from_micros(self.silence_micros / 4);
        quarter.clamp(Duration::from_millis(1), Duration::from_secs(1))
    }
}

/// Connects to the master at `host:port`.
pub async fn dial(
    address: &str,
    secret: Option<&Secret>,
    caller: Caller,
) -> Result<(Sender<ToMaster>, Receiver<FromMaster>, Welcome), ConnectionError> {
    within_handshake_time(async {
        let mut stream = te_net::connect(address).await?;
        let master = stream.peer_addr()?;
        let greeting = async {
            te_net::auth::introduce(&mut stream, secret, PURPOSE).await?;
            stream.write_all(&MAGIC).await?;
            expect_kvferry(&stream).await?;
            let mut magic = [0; MAGIC.len()];
            stream.read_exact(&mut magic).await?;
            check_magic(magic)
        };
        match greeting.await {
            // Mooncake's master hangs up without a word, but so does a master that is stopping.
            Err(ConnectionError::Closed | ConnectionError::Io(_))
                if mooncake::is_master(master).await =>
            {
                return Err(ConnectionError::Mooncake);
            }
            greeting => greeting?,
        };

        let (sender, mut receiver) = split::<_, FromMaster>(stream);
        sender.send(&ToMaster::one_way(Call::Hello(Hello {
            oldest: VERSION,
            newest: VERSION,
            caller,
        })))?;
        match receiver.next().await?.reply {
            Some(Reply::Welcome(welcome)) => Ok((sender, receiver, welcome)),
            Some(Reply::Refusal(refusal)) if refusal.reason() == Reason::Denied => {
                Err(Denial::Told(refusal.detail).into())
            }
            Some(Reply::Refusal(refusal)) => Err(ConnectionError::Refused(refusal)),
            _ => Err(ConnectionError::Garbled("expected a welcome".into())),
        }
    })
    .await
}

/// Does the master's side of the handshake, and tells a caller that is turned down why.
///
/// `admit` is asked once the caller has been let in and has agreed on a version.
pub async fn accept(
    mut stream: TcpStream,
    caller: &te_net::Caller,
    admit: impl FnOnce(Caller) -> Result<Welcome, Refusal>,
) -> Result<(Sender<FromMaster>, Receiver<ToMaster>), ConnectionError> {
    within_handshake_time(async {
        if let Err(error) = expect_kvferry(&stream).await {
            // Whether the stranger hears the refusal changes nothing here.
            let _ = timeout(HANDSHAKE_TIMEOUT / 5, refuse_foreign(stream)).await;
            return Err(error);
        }
        let Opening { bytes, denial } = caller.admit(&mut stream, PURPOSE).await?;
        check_magic(bytes)?;
        stream.write_all(&MAGIC).await?;

        let (sender, mut receiver) = split::<_, ToMaster>(stream);
        let hello = receiver.next_within(MAX_HELLO_BYTES).await?;
        if let Some(denial) = denial {
            let refusal = Refusal::new(Reason::Denied, denial.to_string());
            sender.send(&FromMaster::new(hello.id, Reply::Refusal(refusal)))?;
            return Err(denial.into());
        }
        let answer = check_version(hello.call).and_then(admit);
        let (reply, outcome) = match answer {
            Ok(welcome) => (Reply::Welcome(welcome), Ok(())),
            Err(refusal) => (Reply::Refusal(refusal.clone()), Err(refusal)),
        };
        sender.send(&FromMaster::new(hello.id, reply))?;
        outcome.map_err(ConnectionError::Refused)?;
        Ok((sender, receiver))
    })
    .await
}

/// Does the handshake only to turn the caller down.
pub async fn refuse(stream: TcpStream, caller: te_net::Caller, refusal: Refusal) {
    // It ends in an error whether or not the caller stays to hear it.
    let _ = accept(stream, &caller, |_| Err(refusal)).await;
}

async fn within_handshake_time<T>(
    handshake: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, ConnectionError> {
    let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await;
    outcome.unwrap_or(Err(ConnectionError::Silent))
}

/// Judges the first byte, since a stranger may send no more. The secret's proof starts alike.
async fn expect_kvferry(stream: &TcpStream) -> Result<(), ConnectionError> {
    let mut first = [0];
    match (stream.peek(&mut first).await?, first) {
        (0, _) => Err(ConnectionError::Closed),
        (_, [mooncake::MAGIC]) => Err(ConnectionError::Mooncake),
        _ if MAGIC.starts_with(&first) => Ok(()),
        _ => Err(ConnectionError::Foreign),
    }
}

fn check_magic(bytes: [u8; 8]) -> Result<(), ConnectionError> {
    (bytes == MAGIC)
        .then_some(())
        .ok_or(ConnectionError::Foreign)
}

async fn refuse_foreign(mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(FOREIGN_REFUSAL).await?;
    te_net::close_gently(&mut stream).await
}

fn check_version(first_call: Option<Call>) -> Result<Caller, Refusal> {
    let Some(Call::Hello(hello)) = first_call else {
        let detail = "the first call must be a hello";
        return Err(Refusal::new(Reason::Malformed, detail));
    };
    let (theirs, older) = if hello.newest < VERSION {
        (hello.newest, "the client or donor")
    } else if hello.oldest > VERSION {
        (hello.oldest, "the master")
    } else {
        return Ok(hello.caller);
    };
    let detail = format!(
        "the master speaks store protocol {VERSION} and the client or donor speaks {theirs}; \
         upgrade kvferry on {older}"
    );
    Err(Refusal::new(Reason::Incompatible, detail))
}
