//! The start of a connection: who is there, and which version they speak.

use std::io;

use te_net::{Denial, Opening, auth::Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connection::split;
use crate::limits::{HANDSHAKE_TIMEOUT, MAX_HELLO_BYTES};
use crate::{
    Call, ClientInfo, ConnectionError, FromMaster, Hello, Reason, Receiver, Refusal, Reply, Sender,
    ToMaster, VERSION, Welcome, mooncake,
};

const MAGIC: [u8; 8] = *b"\x89kvstore";

/// What proofs of the cluster secret are for on this port. They come before the magic bytes.
const PURPOSE: &str = "store";

/// Shaped as HTTP so that curl and browsers show it too.
const FOREIGN_REFUSAL: &[u8] = b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n\
    This is the RPC port of a kvferry store master. It serves kvferry's clients and donors, \
    not HTTP and not Mooncake's store.\n";

/// Connects to the master at `host:port`.
pub async fn dial(
    address: &str,
    secret: Option<&Secret>,
    caller: ClientInfo,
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
    admit: impl FnOnce(ClientInfo) -> Result<Welcome, Refusal>,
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

fn check_version(first_call: Option<Call>) -> Result<ClientInfo, Refusal> {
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
