//! A cluster's shared secret, and the proofs that two ends have the same one.
//!
//! The secret never travels. Nothing is encrypted, so this keeps out those who can reach a port, and
//! not those who can read or change the traffic.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use tokio::io::AsyncReadExt;
//!
//! let secret = te_net::auth::Secret::new("correct horse battery staple")?;
//! let (mut caller, mut listener) = tokio::io::duplex(256);
//! let listen = async {
//!     assert_eq!(listener.read_u64().await?.to_be_bytes(), te_net::auth::OPENING);
//!     te_net::auth::answer(&mut listener, Some(&secret), "demo").await
//! };
//! tokio::try_join!(te_net::auth::introduce(&mut caller, Some(&secret), "demo"), listen)?;
//! # Ok(()) }
//! ```

mod handshake;
pub mod http;
mod secret;
mod token;

use std::{net::SocketAddr, sync::Once};

pub use handshake::{Denial, Error, OPENING, answer, introduce};
pub use secret::{Secret, SecretError};
pub use token::{Token, UnfitToken};

/// Warns, once in the life of the process, of a listener that other hosts can use without a secret.
pub fn warn_if_exposed(listener: SocketAddr, secret: Option<&Secret>) {
    static WARNED: Once = Once::new();
    if secret.is_none() && !listener.ip().to_canonical().is_loopback() {
        WARNED.call_once(|| {
            tracing::warn!(
                %listener,
                "no cluster secret is set, so whoever can reach this address can read and \
                 overwrite the cache; set KVFERRY_SECRET_FILE"
            );
        });
    }
}

fn random<const LEN: usize>() -> std::io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
