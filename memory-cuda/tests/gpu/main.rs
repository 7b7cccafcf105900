//! GPU memory alone, and under the engine and the store. Every test whose name lacks `stand_in`
//! runs on a real GPU too.

mod conformance;
mod engine;
mod ipc;
#[allow(unsafe_code)]
mod memory;
mod ordering;
mod paged;
#[allow(unsafe_code)]
mod speed;
#[allow(unsafe_code)]
mod stand_in;
mod stand_in_copies;
mod store;

use memory_cuda::Cuda;
use te_testkit::{Process, TIMEOUT, gpu, pattern};
use transfer_engine::{Engine, EngineConfig};
use transport_core::*;

/// The stand-in's other GPUs each belong to one test, which stops or breaks it.
const SHARED_GPUS: u32 = 4;

/// Where a test keeps a buffer. Numbers wrap round the GPUs that there are.
#[derive(Clone, Copy, Debug)]
enum Place {
    Host,
    /// Host memory that peers on this host can map.
    Lent,
    Gpu(u32),
}

impl Place {
    fn allocate(self, len: usize, access: Access) -> Buffer {
        Buffer::new(self.memory(len), access)
    }

    fn memory(self, len: usize) -> Memory {
        let memory = match self {
            Self::Host => Memory::allocate(len),
            Self::Lent => Memory::allocate(len).and_then(|mut it| it.share().map(|()| it)),
            Self::Gpu(gpu) => cuda().allocate(gpu % cuda().device_count(), len),
        };
        memory.unwrap()
    }

    async fn blank(self, engine: &Engine, len: usize, access: Access) -> Buffer {
        let buffer = self.allocate(len, access);
        engine.register(&[buffer.region().clone()]).await.unwrap();
        buffer
    }

    async fn filled(self, engine: &Engine, seed: u64, len: usize, access: Access) -> Buffer {
        let (mut buffer, mut bytes) = (self.blank(engine, len, access).await, vec![0; len]);
        pattern(seed, 0, &mut bytes);
        buffer.copy_in(0, &bytes).unwrap();
        buffer
    }
}

fn cuda() -> Cuda {
    gpu::install();
    Cuda::load().unwrap()
}

async fn start_engine() -> Engine {
    engine_with("tcp").await
}

async fn engine_with(protocols: &str) -> Engine {
    let mut config = EngineConfig::default();
    (config.protocols, config.timeout) = (protocols.parse().unwrap(), TIMEOUT);
    Engine::start(config).await.unwrap()
}

/// Returns what the process wrote.
#[track_caller]
fn assert_succeeds(mut process: Process) -> String {
    assert!(process.wait().success(), "{}", process.output());
    process.output()
}

fn log_warnings() {
    tracing_subscriber::fmt()
        .with_env_filter("warn,store_master=off")
        .init();
}

#[track_caller]
fn assert_filled(buffer: &Buffer, seed: u64) {
    te_testkit::assert_pattern(seed, 0, &buffer.to_vec().unwrap());
}

fn succeeded(outcomes: Vec<Outcome>) -> Vec<Buffer> {
    let buffers = outcomes.into_iter().map(Outcome::into_result);
    buffers.collect::<Result<_>>().unwrap()
}
