//! The private parsers, for the targets in `testing/fuzz`.

use std::{os::fd::OwnedFd, sync::LazyLock};

use te_net::{Caller, auth::Secret};
use tokio::net::UnixStream;
use transport_core::{Access, Buffer, Identity, Memory, Region};

use crate::{
    LocalConfig,
    target::{Target, channel},
    wire::{
        Address, RegionReply,
        channel::{Hello, STAGE_LEN, Stage},
        this_process,
    },
};

/// Answers the region request on `stream` from `regions`.
pub async fn answer(mut stream: UnixStream, regions: &[Region], secret: Option<Secret>) {
    let caller = Caller::of_this_user(secret.clone());
    let _ = target(regions, secret).serve(&mut stream, &caller).await;
}

/// Carries out the requests on `stream`, from a stage that is full of ones.
pub async fn serve_channel(mut stream: UnixStream, regions: &[Region]) {
    let hello = Hello {
        token: None,
        process: this_process().unwrap(),
        stage: Stage::Host(stage()),
    };
    let _ = channel::serve(&target(regions, None), &mut stream, hello).await;
}

/// Reads a reply, and says whether it hands a region over.
pub async fn is_granted(mut stream: UnixStream) -> bool {
    matches!(
        RegionReply::receive(&mut stream).await,
        Ok(RegionReply::Granted(_))
    )
}

fn target(regions: &[Region], secret: Option<Secret>) -> Target {
    let config = LocalConfig {
        secret,
        ..LocalConfig::default()
    };
    let target = Target::new(Address::of(Identity::new("target").incarnation), &config).unwrap();
    target.offers.add(regions).unwrap();
    target
}

fn stage() -> OwnedFd {
    static STAGE: LazyLock<Buffer> = LazyLock::new(|| {
        let mut memory = Memory::allocate(STAGE_LEN).unwrap();
        memory.share().unwrap();
        let mut stage = Buffer::new(memory, Access::Local);
        stage.bytes_mut().unwrap().fill(0xFF);
        stage
    });
    let file = STAGE.region().shared_file().unwrap();
    file.try_clone_to_owned().unwrap()
}
