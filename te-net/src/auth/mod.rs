//! A cluster's shared secret, and the proofs that two ends have the same one.
//!
//! The secret never travels. Nothing is encrypted, so this keeps out those who can reach a port, and
//! not those who can read or change the traffic.

pub mod digest;
mod handshake;
mod secret;
mod token;

pub use handshake::{OPENING, answer, introduce};
pub use secret::{Secret, SecretError};
pub use token::{Token, UnfitToken};

fn random<const LEN: usize>() -> std::io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
