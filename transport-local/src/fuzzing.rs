//! The private parsers, for the targets in `fuzz/`.

use te_auth::Secret;
use tokio::net::UnixStream;
use transport_core::{Identity, Region};

use crate::{
    target::Target,
    wire::{Address, Verdict},
};

/// Answers the wish on `stream` from `regions`.
pub async fn answer(mut stream: UnixStream, regions: &[Region], secret: Option<Secret>) {
    let address = Address::of(Identity::new("target").incarnation);
    let target = Target::new(address, secret).unwrap();
    target.add(regions).unwrap();
    let _ = target.answer(&mut stream).await;
}

/// Reads a verdict, and says whether it hands a region over.
pub async fn is_granted(stream: UnixStream) -> bool {
    matches!(Verdict::receive(&stream).await, Ok(Verdict::Granted(_)))
}
