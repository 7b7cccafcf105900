//! The start of a connection: who is there, and which version they speak.

use std::io;
use std::time::Duration;

use te_auth::{Denial, OPENING, Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connection::split;
use crate::limits::{HANDSHAKE_TIMEOUT, MAX_HELLO_BYTES};
use crate::{
    Call, ConnectionError, FromMaster, Reason, Receiver, Refusal, Reply, Sender, ToMaster, mooncake,
};

const MAGIC: [u8; 8] = *b"\x89kvstore";

/// What proofs of the cluster secret are for on this port. They come before the magic bytes.
const PURPOSE: &str = "store";

/// Changes only when new fields and new calls cannot express a change.
const VERSION: u32 = 1;

/// Shaped as HTTP so that curl and browsers show it too.
const FOREIGN_REFUSAL: &[u8] = b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n\
    This is the RPC port of a kvferry store master. It serves kvferry's clients and donors, \
    not HTTP and not Mooncake's store.\n";

/// The first call on a connection.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Hello {
    /// The oldest protocol version that the caller speaks.
    #[prost(uint32, tag = "1")]
    pub oldest: u32,
    /// The newest.
    #[prost(uint32, tag = "2")]
    pub newest: u32,
}

/// The answer to [`Hello`], with the master's timers.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Welcome {
    /// The protocol version chosen. [`accept`] fills it in.
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The length of a read guard.
    #[prost(uint64, tag = "2")]
    pub guard_micros: u64,
    /// How often a guard or reservation that is in use should be renewed.
    #[prost(uint64, tag = "3")]
    pub renew_micros: u64,
    /// The silence after which a donor and the master give each other up.
    #[prost(uint64, tag = "4")]
    pub silence_micros: u64,
    /// Whether the master heeds a put's [`Terms`](crate::Terms).
    #[prost(bool, tag = "5")]
    pub knows_terms: bool,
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
) -> Result<(Sender<ToMaster>, Receiver<FromMaster>, Welcome), ConnectionError> {
    within_handshake_time(async {
        let mut stream = te_net::connect(address).await?;
        let master = stream.peer_addr()?;
        let greeting = async {
            te_auth::introduce(&mut stream, secret, PURPOSE).await?;
            stream.write_all(&MAGIC).await?;
            expect_one_of(&mut stream, &[MAGIC]).await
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
        })))?;
        match receiver.next().await?.reply {
            Some(Reply::Welcome(welcome)) => Ok((sender, receiver, welcome)),
            Some(Reply::Refusal(refusal)) if refusal.reason() == Reason::Denied => {
                Err(Denial::Missing.into())
            }
            Some(Reply::Refusal(refusal)) => Err(ConnectionError::Refused(refusal)),
            _ => Err(ConnectionError::Garbled("expected a welcome".into())),
        }
    })
    .await
}

/// Does the master's side of the handshake, and tells a caller that is turned down why.
pub async fn accept(
    stream: TcpStream,
    secret: Option<&Secret>,
    welcome: Welcome,
) -> Result<(Sender<FromMaster>, Receiver<ToMaster>), ConnectionError> {
    answer_hello(stream, secret, Ok(welcome)).await
}

/// Does the handshake only to turn the caller down.
pub async fn refuse(stream: TcpStream, secret: Option<Secret>, refusal: Refusal) {
    // It ends in an error whether or not the caller stays to hear it.
    let _ = answer_hello(stream, secret.as_ref(), Err(refusal)).await;
}

async fn answer_hello(
    mut stream: TcpStream,
    secret: Option<&Secret>,
    mut answer: Result<Welcome, Refusal>,
) -> Result<(Sender<FromMaster>, Receiver<ToMaster>), ConnectionError> {
    within_handshake_time(async {
        stream.set_nodelay(true)?;
        match expect_one_of(&mut stream, &[OPENING, MAGIC]).await {
            Ok(OPENING) => {
                te_auth::answer(&mut stream, secret, PURPOSE).await?;
                expect_one_of(&mut stream, &[MAGIC]).await?;
            }
            Ok(_) if secret.is_none() => {}
            Ok(_) => {
                answer = Err(Refusal {
                    reason: Reason::Denied.into(),
                    detail: Denial::Missing.to_string(),
                });
            }
            Err(error) => {
                // Whether the stranger hears the refusal changes nothing here.
                let _ = timeout(HANDSHAKE_TIMEOUT / 5, refuse_foreign(stream)).await;
                return Err(error);
            }
        }
        stream.write_all(&MAGIC).await?;

        let (sender, mut receiver) = split::<_, ToMaster>(stream);
        let hello = receiver.next_within(MAX_HELLO_BYTES).await?;
        let with_version = |version| answer.map(|welcome| Welcome { version, ..welcome });
        let (reply, outcome) = match check_version(hello.call).and_then(with_version) {
            Ok(welcome) => (Reply::Welcome(welcome), Ok(())),
            Err(refusal) => (Reply::Refusal(refusal.clone()), Err(refusal)),
        };
        sender.send(&FromMaster::new(hello.id, reply))?;
        outcome.map_err(ConnectionError::Refused)?;
        Ok((sender, receiver))
    })
    .await
}

async fn within_handshake_time<T>(
    handshake: impl Future<Output = Result<T, ConnectionError>>,
) -> Result<T, ConnectionError> {
    let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await;
    outcome.unwrap_or(Err(ConnectionError::Silent))
}

/// Fails at the first wrong byte, since a stranger may send fewer than eight.
async fn expect_one_of(
    stream: &mut TcpStream,
    starts: &[[u8; 8]],
) -> Result<[u8; 8], ConnectionError> {
    let mut seen = [0; MAGIC.len()];
    let mut filled = 0;
    while filled < seen.len() {
        match stream.read(&mut seen[filled..]).await? {
            0 => return Err(ConnectionError::Closed),
            read => filled += read,
        }
        if seen[0] == mooncake::MAGIC {
            return Err(ConnectionError::Mooncake);
        }
        if !starts
            .iter()
            .any(|start| start.starts_with(&seen[..filled]))
        {
            return Err(ConnectionError::Foreign);
        }
    }
    Ok(seen)
}

async fn refuse_foreign(mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(FOREIGN_REFUSAL).await?;
    te_net::close_gently(&mut stream).await
}

fn check_version(first_call: Option<Call>) -> Result<u32, Refusal> {
    let (reason, detail) = match first_call {
        Some(Call::Hello(Hello { oldest, newest })) if (oldest..=newest).contains(&VERSION) => {
            return Ok(VERSION);
        }
        Some(Call::Hello(Hello { oldest, newest })) => (
            Reason::Incompatible,
            format!(
                "the master speaks store protocol {VERSION} and the caller {oldest} to {newest}; \
                 upgrade the older one"
            ),
        ),
        _ => (Reason::Malformed, "the first call must be a hello".into()),
    };
    Err(Refusal {
        reason: reason.into(),
        detail,
    })
}
