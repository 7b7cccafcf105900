//! Where the lent memory comes from.

use std::convert::Infallible;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use transfer_engine::{Access, Buffer, Engine, FileRange, Memory, Result, TransferError};

use crate::leaving::LeaveDeadline;
use crate::{Backing, Config};

/// How soon a donor notices that its file has been damaged.
const CANARY_POLL: Duration = Duration::from_millis(50);

/// Registers the memory to lend.
pub(crate) async fn allocate(
    engine: &Engine,
    config: &Config,
) -> Result<(Buffer, Option<FileRange>)> {
    let len = config.capacity;
    let (file, memory) = match config.backing.clone() {
        Backing::Anonymous if config.is_replaceable => (None, heritable(engine, len)?),
        // Public, since it never holds anything but objects, and readers' guards outlast their reads.
        Backing::Anonymous => (None, engine.make_public(Memory::allocate(len)?)),
        Backing::NumaNode(node) => (None, engine.make_public(Memory::allocate_on(len, node)?)),
        Backing::File { path, offset } => {
            let mapped = spawn_blocking(move || FileRange::map(&path, offset, len)).await;
            let (file, memory) = mapped.map_err(|_| TransferError::Closed)??;
            (Some(file), memory)
        }
    };
    let buffer = Buffer::new(memory, Access::ReadWrite);
    engine.register(&[buffer.region().clone()]).await?;
    Ok((buffer, file))
}

fn heritable(engine: &Engine, len: usize) -> Result<Memory> {
    Memory::allocate_heritable(len).or_else(|error| {
        let memory = engine.make_public(Memory::allocate(len)?);
        tracing::warn!("no other process can take this node over: {error}");
        Ok(memory)
    })
}

/// Has the donor leave at once, with no handover, if its file is damaged.
pub(crate) async fn watch(file: Option<&FileRange>, deadline: &LeaveDeadline) -> Infallible {
    if let Some(file) = file {
        while file.is_intact() {
            sleep(CANARY_POLL).await;
        }
        tracing::error!("a mounted file was truncated or overwritten; its objects are lost");
        deadline.set(Duration::ZERO);
    }
    std::future::pending().await
}
