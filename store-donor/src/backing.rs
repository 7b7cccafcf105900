//! Where the lent memory comes from.

use std::convert::Infallible;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;
use transfer_engine::{
    Access, Buffer, Engine, FileRange, Memory, PageForecast, Protocol, Result, TransferError,
};

use crate::leaving::LeaveDeadline;
use crate::{Backing, Config};

/// How soon a donor notices that its file has been damaged.
const CANARY_POLL: Duration = Duration::from_millis(50);

/// Registers the memory to lend.
pub(crate) async fn allocate(
    engine: &Engine,
    config: &Config,
) -> Result<(Buffer, Option<FileRange>)> {
    let (lender, config) = (engine.clone(), config.clone());
    let mapped = spawn_blocking(move || map(&lender, &config)).await;
    let (memory, file) = mapped.map_err(|_| TransferError::Closed)??;
    let buffer = Buffer::new(memory, Access::ReadWrite);
    engine.register(&[buffer.region().clone()]).await?;
    Ok((buffer, file))
}

/// New memory is public, since it holds nothing but objects, and readers' guards outlast their reads.
fn map(engine: &Engine, config: &Config) -> Result<(Memory, Option<FileRange>)> {
    let len = config.capacity;
    let memory = match (&config.backing, config.reserved_pages) {
        (Backing::File { path, offset }, _) => {
            let (file, memory) = FileRange::map(path, *offset, len)?;
            return Ok((memory, Some(file)));
        }
        (Backing::NumaNode(node), Some(size)) => {
            Memory::allocate_reserved(len, size, &[*node], false)?
        }
        (Backing::NumaNode(node), None) => engine.make_public(Memory::allocate_on(len, *node)?),
        (Backing::Anonymous, Some(size)) => {
            Memory::allocate_reserved(len, size, &engine.numa_nodes(), config.is_replaceable)?
        }
        (Backing::Anonymous, None) => {
            warn_of_small_pages(engine);
            let memory = match config.is_replaceable {
                true => heritable(engine, len)?,
                false => engine.make_public(Memory::allocate(len)?),
            };
            memory.spread(&engine.numa_nodes())?
        }
    };
    Ok((memory, None))
}

fn heritable(engine: &Engine, len: usize) -> Result<Memory> {
    Memory::allocate_heritable(len).or_else(|error| {
        let memory = engine.make_public(Memory::allocate(len)?);
        tracing::warn!("no other process can take this node over: {error}");
        Ok(memory)
    })
}

fn warn_of_small_pages(engine: &Engine) {
    if engine.protocols().contains(&Protocol::Rdma)
        && let PageForecast {
            reason,
            remedy: Some(remedy),
            ..
        } = PageForecast::for_lent_memory(None)
    {
        tracing::warn!("lent memory is in small pages, which slow NICs down: {reason}. {remedy}");
    }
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
