//! Work that is repeated leaves nothing behind. Each test has a process of its own to measure.
//! Soft-RoCE on an emulated CPU gets far fewer rounds than TCP.

use std::{
    fs,
    time::{Duration, Instant},
};

use te_testkit::{Process, TIMEOUT, role, status_kib};
use transfer_engine::{Access, Engine, Operation, Protocol, Request};

use super::{POOL, Rig, Setup, run};

pub(crate) async fn small_transfers_leave_nothing_behind(rig: Rig) {
    in_a_process(transfer, &rig);
}

pub(crate) async fn registrations_leave_nothing_behind(rig: Rig) {
    in_a_process(register, &rig);
}

pub(crate) async fn restarts_of_a_peer_leave_nothing_behind(rig: Rig) {
    in_a_process(restart, &rig);
}

role!(transfer);
fn transfer(args: &[String]) {
    const BATCH: usize = 100;
    on_rig(args, async |rig| {
        let (initiator, far) = (rig.initiator().await, rig.far_engine().await);
        let offered = far.allocate(8 * BATCH, Access::ReadWrite).await.unwrap();
        let peer = initiator.engine.open(far.name()).await.unwrap();
        let mut local = Some(initiator.blank(8 * BATCH).await);
        let addrs = (0..BATCH).map(|index| offered.addr() + 8 * index as u64);
        let rounds = rig.size(1_000_000, 4000) / BATCH;
        stays_flat(&[&initiator.engine, &far], rounds, async |round| {
            let operation = [Operation::Write, Operation::Read][round % 2];
            let buffer = local.take().unwrap();
            local = Some((initiator.scatter(&peer, operation, buffer, addrs.clone())).await);
        })
        .await;
    });
}

role!(register);
fn register(args: &[String]) {
    on_rig(args, async |rig| {
        let (initiator, far) = (rig.initiator().await, rig.far_engine().await);
        let peer = initiator.engine.open(far.name()).await.unwrap();
        let mut local = Some(initiator.blank(64).await);
        let rounds = rig.size(100_000, 200);
        stays_flat(&[&initiator.engine, &far], rounds, async |round| {
            let mut offered = far.allocate(64, Access::ReadWrite).await.unwrap();
            // Makes a region that leaks cost a page.
            offered.copy_in(0, b"touched").unwrap();
            if round % (rounds / 10) == 0 {
                // A later region may have this one's address, so the old keys must not be used.
                initiator.engine.open(far.name()).await.unwrap();
                let read = Request::read(local.take().unwrap(), offered.addr());
                let read = initiator.landed(run(&peer, read).await);
                assert!(read.bytes().unwrap().starts_with(b"touched"));
                local = Some(read);
            }
            far.unregister(&[offered.region().clone()]).await.unwrap();
        })
        .await;
    });
}

role!(restart);
fn restart(args: &[String]) {
    on_rig(args, async |rig| {
        let (initiator, mut target, _) = rig.connect().await;
        let mut local = Some(initiator.blank(64).await);
        let mut kept = None;
        stays_flat(&[&initiator.engine], rig.size(200, 4), async |_| {
            target.restart();
            let peer = kept.insert(initiator.open(&target).await);
            let write = Request::write(local.take().unwrap(), initiator.addr(POOL.start));
            local = Some(initiator.landed(run(peer, write).await));
        })
        .await;
    });
}

/// Compares the process after a tenth of the `rounds`, when its pools are warm, and after all.
async fn stays_flat(engines: &[&Engine], rounds: usize, mut round: impl AsyncFnMut(usize)) {
    let warm_up = rounds.div_ceil(10);
    for index in 0..warm_up {
        round(index).await;
    }
    let warm = Footprint::of(engines);
    for index in warm_up..warm_up + rounds {
        round(index).await;
    }
    let deadline = Instant::now() + TIMEOUT / 2;
    while let Some(grown) = Some(Footprint::of(engines)).filter(|now| now.exceeds(&warm)) {
        assert!(Instant::now() < deadline, "{warm:?} grew to {grown:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[derive(Debug)]
struct Footprint {
    /// Sockets among them.
    descriptors: usize,
    queue_pairs: usize,
    pinned_kib: usize,
    resident_kib: usize,
}

impl Footprint {
    fn of(engines: &[&Engine]) -> Self {
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            queue_pairs: engines.iter().map(|engine| engine.queue_pairs()).sum(),
            pinned_kib: pinned_kib(),
            resident_kib: status_kib(std::process::id(), "RssAnon"),
        }
    }

    /// A link may yet open its second connection, and the allocator keeps some memory.
    fn exceeds(&self, warm: &Self) -> bool {
        self.descriptors > warm.descriptors + 2
            || self.queue_pairs > warm.queue_pairs
            || self.pinned_kib > warm.pinned_kib
            || self.resident_kib > warm.resident_kib + 4096
    }
}

/// The kernel's count of this process's memory in RDMA memory regions, once for each.
fn pinned_kib() -> usize {
    status_kib(std::process::id(), "VmPin")
}

fn in_a_process(role: impl Fn(&[String]), rig: &Rig) {
    let ends = serde_json::to_string(&[&rig.near, &rig.far]).unwrap();
    let mut process = Process::role(role, [ends, rig.protocol.to_string()]);
    process.wait_for_line_within(5 * TIMEOUT, "stayed flat");
}

fn on_rig(args: &[String], test: impl AsyncFnOnce(Rig)) {
    let [near, far]: [Setup; 2] = serde_json::from_str(&args[0]).unwrap();
    let protocol = match args[1].as_str() {
        "tcp" => Protocol::Tcp,
        _ => Protocol::Rdma,
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    (runtime.enable_all().build().unwrap()).block_on(test(Rig {
        near,
        far,
        protocol,
    }));
    println!("stayed flat");
}
