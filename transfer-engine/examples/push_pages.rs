//! A prefill node pushes pages into a decode node's pool, and then tells it so.

use transfer_engine::{Access, Engine, EngineConfig, Error, Request};

const PAGE: usize = 64 << 10;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let decode = Engine::start(EngineConfig::default()).await?;
    let pool = decode.allocate(8 * PAGE, Access::ReadWrite).await?;

    let prefill = Engine::start(EngineConfig::default()).await?;
    let mut pages = prefill.allocate(3 * PAGE, Access::Local).await?;
    pages.copy_in(0, &vec![7; 3 * PAGE])?;

    let peer = prefill.open(decode.name()).await?;
    let slots = [5, 0, 2].map(|slot| pool.addr() + slot * PAGE as u64);
    let writes = pages
        .into_chunks(PAGE)
        .zip(slots)
        .map(|(page, slot)| Request::write(page, slot));
    for outcome in peer.submit(writes.collect()).await {
        outcome.into_result()?;
    }
    peer.notify("request-1", "done").await?;

    let notify = decode.next_notify().await?;
    assert_eq!(pool.to_vec()?[5 * PAGE], 7);
    println!(
        "{} is {}, over {}",
        notify.name,
        notify.message,
        peer.protocol()
    );
    Ok(())
}
