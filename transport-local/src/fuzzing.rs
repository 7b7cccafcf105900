//! The private parsers, for the targets in `fuzz/`.

use te_auth::Secret;
use tokio::net::UnixStream;
use transport_core::{Identity, Region};

use crate::{
    LocalConfig,
    target::Target,
    wire::{Address, Verdict},
};

/// Answers the wish on `stream` from `regions`.
pub async fn answer(mut stream: UnixStream, regions: &[Region], secret: Option<Secret>) {
    let address = Address::of(Identity::new("target").incarnation);
    let config = LocalConfig {
        secret,
        ..LocalConfig::default()
    };
    let target = Target::new(address, &config).unwrap();
    target.offers.add(regions).unwrap();
    let _ = target.serve(&mut stream).await;
}

/// Reads a verdict, and says whether it hands a region over.
pub async fn is_granted(stream: UnixStream) -> bool {
    matches!(Verdict::receive(&stream).await, Ok(Verdict::Granted(_)))
}
