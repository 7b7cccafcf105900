//! One node writes a page from the first GPU into another node's pool on the last GPU.

use memory_cuda::Cuda;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, Error, Request};

const PAGE: usize = 1 << 20;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let cuda = Cuda::load()?;
    let last = cuda.device_count() - 1;

    let decode = Engine::start(EngineConfig::default()).await?;
    let pool = Buffer::new(cuda.allocate(last, 8 * PAGE)?, Access::ReadWrite);
    decode.register(&[pool.region().clone()]).await?;

    let prefill = Engine::start(EngineConfig::default()).await?;
    let mut page = Buffer::new(cuda.allocate(0, PAGE)?, Access::Local);
    prefill.register(&[page.region().clone()]).await?;
    page.copy_in(0, &vec![7; PAGE])?;

    let peer = prefill.open(decode.name()).await?;
    let write = Request::write(page, pool.addr() + 5 * PAGE as u64);
    for outcome in peer.submit(vec![write]).await {
        outcome.into_result()?;
    }

    assert_eq!(pool.to_vec()?[5 * PAGE..6 * PAGE], vec![7; PAGE]);
    println!("wrote from GPU 0 to GPU {last}, over {}", peer.protocol());
    Ok(())
}
