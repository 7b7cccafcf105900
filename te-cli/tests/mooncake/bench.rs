//! Each project's bench against the other's target, with the same flags for both.

use te_testkit::{Process, TIMEOUT, eventually_async};
use transfer_engine::{Access, Engine, EngineConfig, Protocol, Request};

use crate::kvferry::{report, serve};
use crate::node::{OUR_DEVICE, THEIR_DEVICE};
use crate::wheel;

const BLOCK: usize = 70_001;
const BATCH: usize = 4;
const THREADS: usize = 2;

pub(crate) fn ours_against_theirs(protocol: Protocol) {
    let mut target = their_bench(protocol, "--mode=target");
    let line = target.wait_for_line("listening on ");
    let (_, address) = line.split_once("listening on ").unwrap();
    let address = address.split([' ', ',']).next().unwrap();
    // It announces its port before it has any memory.
    with_onlooker(protocol, async |engine| {
        eventually_async(TIMEOUT, async || {
            let peer = engine.open(address).await;
            peer.is_ok_and(|peer| !peer.descriptor().buffers.is_empty())
        })
        .await;
    });

    for operation in ["read", "write"] {
        let (report, _) = report(&format!(
            "bench {} --segment_id={address} --operation={operation} --verify",
            flags(protocol, OUR_DEVICE)
        ));
        assert_eq!(report["transport"], protocol.as_str());
        assert!(
            report["requests_per_second"].as_f64() > Some(0.0),
            "{report}"
        );
    }
}

pub(crate) fn theirs_against_ours(protocol: Protocol) {
    let flags = flags(protocol, OUR_DEVICE);
    let (_target, address) = serve(&format!("bench --mode=target {flags}"));
    for operation in ["read", "write"] {
        let run = format!("--segment_id={address} --operation={operation}");
        let mut initiator = their_bench(protocol, &run);
        let result = initiator.wait_for_line("Test completed: ");
        assert!(!result.contains("batch count 0,"), "{result}");
        assert!(initiator.wait().success());
    }

    // Their bench checks no byte. It writes zeros, over the 0xCC that our target starts with.
    let written = BLOCK * BATCH * THREADS;
    let bytes = with_onlooker(protocol, async |engine| {
        let peer = engine.open(&address).await.unwrap();
        let buffer = engine.allocate(written + 1, Access::Local).await.unwrap();
        let read = Request::read(buffer, peer.descriptor().buffers[0].addr);
        let outcome = peer.submit(vec![read]).await.remove(0);
        outcome.into_result().unwrap().to_vec().unwrap()
    });
    // On a host with several NUMA nodes, only the first thread is sure to use the first buffer.
    let mut blocks = bytes[..written].chunks(BLOCK).step_by(THREADS);
    assert!(blocks.all(|block| block == [0; BLOCK]));
    assert_eq!(bytes[written], 0xCC);
}

fn their_bench(protocol: Protocol, role: &str) -> Process {
    let mut command = wheel::program("transfer_engine_bench");
    command.args(flags(protocol, THEIR_DEVICE).split_whitespace());
    command.args(role.split(' '));
    Process::spawn(command)
}

fn flags(protocol: Protocol, device: &str) -> String {
    let device = match protocol {
        Protocol::Rdma => format!("--device_name={device}"),
        _ => String::new(),
    };
    format!(
        "--metadata_server=P2PHANDSHAKE --local_server_name=127.0.0.1 --protocol={protocol} \
         {device} --block_size={BLOCK} --batch_size={BATCH} --threads={THREADS} \
         --buffer_size=1048576 --duration=1"
    )
}

/// Runs `look` with a third node, through which the test sees a target.
fn with_onlooker<T>(protocol: Protocol, look: impl AsyncFnOnce(&Engine) -> T) -> T {
    let mut config = EngineConfig::default();
    config.protocols = protocol.as_str().parse().unwrap();
    config.rdma.devices = vec![OUR_DEVICE.to_owned()];
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let engine = Engine::start(config).await.unwrap();
        let seen = look(&engine).await;
        engine.shutdown().await;
        seen
    })
}
