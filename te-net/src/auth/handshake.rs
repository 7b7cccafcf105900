//! The mutual challenge and response at the start of a stream.
//!
//! | From | Bytes |
//! |---|---|
//! | Caller | [`OPENING`], a nonce |
//! | Listener | [`OPENING`], a verdict, a nonce |
//! | Caller | Its proof |
//! | Listener | A verdict, its proof |
//!
//! A proof is the HMAC-SHA256, under the secret, of the prover's role, both nonces and the purpose.
//! The caller goes first, so a stranger who connects gets nothing to test guesses against.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Secret, random};
use crate::{Denial, Error};

/// The first bytes from a caller that has a secret, by which a listener knows to [`answer`].
pub const OPENING: [u8; 8] = *b"\x89kvauth1";

const GO_ON: u8 = 0;
const STOP: u8 = 1;

const CALLER: u8 = b'C';
const LISTENER: u8 = b'L';

/// A nonce or a proof.
type Block = [u8; 32];

/// Does the caller's side, or nothing if it has no secret. It sets no deadline.
///
/// A proof for one `purpose` is worth nothing for another.
pub async fn introduce(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: Option<&Secret>,
    purpose: &str,
) -> Result<(), Error> {
    let Some(secret) = secret else {
        return Ok(());
    };
    let ours: Block = random()?;
    stream.write_all(&[&OPENING[..], &ours].concat()).await?;
    let opening = read(stream).await.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => io::Error::new(
            error.kind(),
            "it hung up on the cluster secret's challenge, as Mooncake does",
        ),
        _ => error,
    });
    if opening? != OPENING {
        return Err(Denial::Foreign.into());
    }
    let theirs = read_block(stream, Denial::Unexpected).await?;

    let proof = |role| proof(secret, role, [&ours, &theirs], purpose);
    stream
        .write_all(&proof(CALLER).finalize().into_bytes())
        .await?;
    let shown = read_block(stream, Denial::Wrong).await?;
    Ok(proof(LISTENER)
        .verify_slice(&shown)
        .map_err(|_| Denial::Wrong)?)
}

/// Does the listener's side, once it has read [`OPENING`]. It sets no deadline.
pub async fn answer(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: Option<&Secret>,
    purpose: &str,
) -> Result<(), Error> {
    let theirs: Block = read(stream).await?;
    let Some(secret) = secret else {
        stream.write_all(&[&OPENING[..], &[STOP]].concat()).await?;
        return Err(Denial::Unexpected.into());
    };
    let ours: Block = random()?;
    stream
        .write_all(&[&OPENING[..], &[GO_ON], &ours].concat())
        .await?;

    let proof = |role| proof(secret, role, [&theirs, &ours], purpose);
    let shown: Block = read(stream).await?;
    if proof(CALLER).verify_slice(&shown).is_err() {
        stream.write_all(&[STOP]).await?;
        return Err(Denial::Wrong.into());
    }
    let proof = proof(LISTENER).finalize().into_bytes();
    Ok(stream.write_all(&[&[GO_ON], &proof[..]].concat()).await?)
}

fn proof(
    secret: &Secret,
    role: u8,
    [callers, listeners]: [&Block; 2],
    purpose: &str,
) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(secret.text().as_bytes())
        .expect("HMAC takes keys of any length")
        .chain_update([role])
        .chain_update(callers)
        .chain_update(listeners)
        .chain_update(purpose)
}

/// Reads a verdict, and what follows it unless that is to stop.
async fn read_block(stream: &mut (impl AsyncRead + Unpin), denial: Denial) -> Result<Block, Error> {
    match stream.read_u8().await? {
        GO_ON => Ok(read(stream).await?),
        _ => Err(denial.into()),
    }
}

async fn read<const LEN: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex, join, sink};

    use super::*;

    fn secret(letter: &str) -> Option<Secret> {
        Secret::new(&letter.repeat(16)).ok()
    }

    fn denial(result: Result<(), Error>) -> Option<Denial> {
        result.err().map(|error| match error {
            Error::Denied(denial) => denial,
            Error::Io(error) => panic!("{error}"),
        })
    }

    /// Passes bytes on until `from` ends, and returns them.
    async fn tap(mut from: DuplexStream, mut to: DuplexStream) -> Vec<u8> {
        let mut seen = Vec::new();
        while let Ok(byte) = from.read_u8().await {
            seen.push(byte);
            to.write_u8(byte).await.unwrap();
        }
        seen
    }

    /// How it ended for the caller and the listener, and what each sent.
    async fn meet(
        callers: (Option<Secret>, &str),
        listeners: (Option<Secret>, &str),
    ) -> ([Option<Denial>; 2], [Vec<u8>; 2]) {
        let [(a, b), (c, d), (e, f), (g, h)] = [(); 4].map(|()| duplex(256));
        let call = async move { introduce(&mut join(h, a), callers.0.as_ref(), callers.1).await };
        let listen = async move {
            let mut stream = join(d, e);
            assert_eq!(read(&mut stream).await.unwrap(), OPENING);
            answer(&mut stream, listeners.0.as_ref(), listeners.1).await
        };
        let (called, listened, said, answered) = tokio::join!(call, listen, tap(b, c), tap(f, g));
        ([called, listened].map(denial), [said, answered])
    }

    #[tokio::test]
    async fn both_ends_learn_whether_they_share_a_secret_and_a_purpose() {
        for (listeners, expected) in [
            ((secret("a"), "data"), None),
            ((secret("b"), "data"), Some(Denial::Wrong)),
            ((secret("a"), "other"), Some(Denial::Wrong)),
            ((None, "data"), Some(Denial::Unexpected)),
        ] {
            let (denials, sent) = meet((secret("a"), "data"), listeners).await;
            assert_eq!(denials, [expected.clone(), expected]);
            assert!(!sent.concat().windows(8).any(|bytes| bytes == b"aaaaaaaa"));
        }
    }

    #[tokio::test]
    async fn a_recording_convinces_neither_end() {
        let (_, [said, answered]) = meet((secret("a"), "data"), (secret("a"), "data")).await;
        let secret = secret("a");
        let mut as_caller = join(&said[OPENING.len()..], sink());
        let listened = answer(&mut as_caller, secret.as_ref(), "data").await;
        let called = introduce(&mut join(&answered[..], sink()), secret.as_ref(), "data").await;
        assert_eq!(
            [listened, called].map(denial),
            [const { Some(Denial::Wrong) }; 2]
        );
    }

    #[tokio::test]
    async fn a_listener_cannot_hand_the_callers_proof_back() {
        let (mut caller, mut mirror) = duplex(256);
        let reflect = async {
            let hello: [u8; 40] = read(&mut mirror).await?;
            mirror
                .write_all(&[&OPENING[..], &[GO_ON], &hello[8..]].concat())
                .await?;
            let proof: Block = read(&mut mirror).await?;
            mirror.write_all(&[&[GO_ON], &proof[..]].concat()).await
        };
        let secret = secret("a");
        let (called, _) = tokio::join!(introduce(&mut caller, secret.as_ref(), "data"), reflect);
        assert_eq!(denial(called), Some(Denial::Wrong));
    }
}
