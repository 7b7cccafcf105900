//! Memory on NUMA nodes that have a cable each. The guest has two nodes; a host may have one.

use std::ptr::NonNull;

use te_testkit::{TIMEOUT, assert_pattern, lab, pattern};
use transfer_engine::{
    Access, Buffer, Engine, EngineConfig, Memory, Peer, PriorityMatrix, Protocol, Request,
};

use crate::common::run;

const STRIPE: usize = 2 << 20;
const PIECE: usize = 128 << 10;

/// In its matrix, device `i` is the one beside node `i`.
async fn start(devices: Vec<String>) -> Engine {
    let mut matrix = PriorityMatrix::default();
    for (node, device) in devices.iter().enumerate() {
        matrix.insert(format!("cpu:{node}"), vec![device.clone()], Vec::new());
    }
    let mut config = EngineConfig::default();
    (config.protocols, config.timeout) = (Protocol::Rdma.into(), TIMEOUT);
    (config.rdma.priority_matrix, config.rdma.path_timeout) = (Some(matrix), TIMEOUT);
    Engine::start(config).await.unwrap()
}

async fn register(engine: &Engine, memory: Memory, access: Access) -> Buffer {
    let buffer = Buffer::new(memory, access);
    engine.register(&[buffer.region().clone()]).await.unwrap();
    buffer
}

/// Reads into `local`, which must then hold the pattern from `offset` on. Gives each rail's bytes.
async fn read(near: &Engine, peer: &Peer, local: Buffer, offset: usize) -> Vec<usize> {
    let (before, start) = (near.rails(), peer.descriptor().buffers[0].addr);
    let outcome = run(peer, Request::read(local, start + offset as u64)).await;
    assert_pattern(
        1,
        offset as u64,
        outcome.into_result().unwrap().bytes().unwrap(),
    );
    let rails = near.rails().into_iter().zip(before);
    (rails.map(|(now, before)| (now.bytes - before.bytes) as usize)).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn bytes_take_the_cable_beside_their_pages() {
    let (near, far) = (start(lab::side_a()).await, start(lab::side_b()).await);
    let spread = || {
        Memory::allocate(2 * STRIPE)
            .unwrap()
            .spread(&far.numa_nodes())
    };
    let mut offered = register(&far, spread().unwrap(), Access::ReadOnly).await;
    let mut bytes = vec![0; 2 * STRIPE];
    pattern(1, 0, &mut bytes);
    offered.copy_in(0, &bytes).unwrap();
    let peer = near.open(far.name()).await.unwrap();

    // Each end has one piece at the end of node 0's stripe, and two at the start of node 1's.
    let mut local = register(&near, spread().unwrap(), Access::Local).await;
    local.split_to(STRIPE - PIECE);
    let carried = read(&near, &peer, local.split_to(3 * PIECE), STRIPE - PIECE).await;
    if lab::is_guest() {
        let buffers = &peer.descriptor().buffers;
        let names: Vec<_> = buffers.iter().map(|it| &it.name).collect();
        assert_eq!(names, ["cpu:0", "cpu:1"]);
        assert_eq!(carried, [PIECE, 2 * PIECE]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_callers_region_is_on_the_node_of_its_pages_or_on_none() {
    let (near, far) = (start(lab::side_a()).await, start(lab::side_b()).await);
    let nodes = far.numa_nodes();
    assert!(!lab::is_guest() || nodes == [0, 1], "{nodes:?}");
    let mut expected = Vec::new();
    for nodes in nodes.chunks(1).chain([&nodes[..]]) {
        let owner = Memory::allocate(2 * STRIPE).unwrap().spread(nodes).unwrap();
        let mut owner = Buffer::new(owner, Access::Local);
        let start = NonNull::from(owner.bytes_mut().unwrap()).cast();
        // SAFETY: the memory keeps its owner, which nothing else uses.
        let tensor = unsafe { Memory::from_raw(start, 2 * STRIPE) }.unwrap();
        register(&far, tensor.with_owner(owner), Access::ReadOnly).await;
        expected.push(match nodes {
            [node] => format!("cpu:{node}"),
            _ => "*".to_owned(),
        });
    }
    let descriptor = near.open(far.name()).await.unwrap().descriptor();
    let names: Vec<_> = descriptor.buffers.iter().map(|it| &*it.name).collect();
    assert_eq!(names, expected);
}
