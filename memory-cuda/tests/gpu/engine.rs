//! Transfers between engines.

use crate::{Place::*, *};

#[tokio::test(flavor = "multi_thread")]
async fn pages_of_any_size_move_between_host_and_device_memory() {
    const LEN: usize = (3 << 20) + 17;
    let (near, far) = (start_engine().await, start_engine().await);
    let peer = near.open(far.name()).await.unwrap();
    for (local, remote) in [
        (Host, Host),
        (Gpu(0), Host),
        (Host, Gpu(0)),
        (Gpu(0), Gpu(1)),
    ] {
        for page in [1000, 70_000, LEN] {
            let offered = remote.blank(&far, LEN, Access::ReadWrite).await;
            let transfer = async |operation, buffer: Buffer| {
                let addrs = (offered.addr()..).step_by(page);
                let pages = buffer.into_chunks(page).zip(addrs);
                let requests = pages.map(|(page, addr)| Request::new(operation, page, addr));
                let pages = succeeded(peer.submit(requests.collect()).await).into_iter();
                let join = |mut whole: Buffer, page| whole.join(page).map(|()| whole).unwrap();
                pages.reduce(join).unwrap()
            };
            let (seed, blank) = (page as u64, local.blank(&near, LEN, Access::Local).await);
            let source = local.filled(&near, seed, LEN, Access::Local).await;
            transfer(Operation::Write, source).await;
            assert_filled(&offered, seed);
            assert_filled(&transfer(Operation::Read, blank).await, seed);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_batch_mixes_reads_and_writes_over_every_gpu_and_the_host() {
    let (near, far) = (start_engine().await, start_engine().await);
    let peer = near.open(far.name()).await.unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    let (mut requests, mut offers) = (Vec::new(), Vec::new());
    for seed in 0..120 {
        let [local, remote] = [(); 2].map(|()| match rng.u32(..=SHARED_GPUS) {
            SHARED_GPUS => Host,
            gpu => Gpu(gpu),
        });
        let most = rng.choice([100, 20_000, 700_000]).unwrap();
        let len = rng.usize(1..most);
        let (operation, seeds) = match rng.bool() {
            true => (Operation::Write, [seed, !seed]),
            false => (Operation::Read, [!seed, seed]),
        };
        let buffer = local.filled(&near, seeds[0], len, Access::Local).await;
        let offered = remote.filled(&far, seeds[1], len, Access::ReadWrite).await;
        requests.push(Request::new(operation, buffer, offered.addr()));
        offers.push(offered);
    }
    let buffers = succeeded(peer.submit(requests).await);
    for (seed, (buffer, offered)) in (0..).zip(buffers.iter().zip(&offers)) {
        assert_filled(buffer, seed);
        assert_filled(offered, seed);
    }
}

/// Both batches share connections, which have copied ahead when the cancel comes.
#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_write_leaves_no_wrong_byte_in_its_own_range_or_another() {
    const LEN: usize = 2 << 20;
    let (near, far) = (start_engine().await, start_engine().await);
    let peer = near.open(far.name()).await.unwrap();
    for delay in [0, 5, 15, 30] {
        let mut started = Vec::new();
        for (seed, repeats) in [(1, 1000), (2, 20)] {
            let source = Gpu(0).filled(&near, seed, LEN, Access::Local).await;
            let offered = Host.blank(&far, LEN, Access::ReadWrite).await;
            let spans = vec![Span::new(0, offered.addr(), LEN); repeats];
            let request = Request::with_spans(Operation::Write, source, spans);
            started.push((peer.submit(vec![request]), offered));
        }
        let [(cancelled, partial), (kept, whole)] = started.try_into().unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
        cancelled.cancel();
        let source = cancelled.await.remove(0).into_buffer().to_vec().unwrap();
        succeeded(kept.await);
        assert_filled(&whole, 2);
        let mut bytes = partial.to_vec().unwrap().into_iter().zip(source);
        assert!(bytes.all(|(found, sent)| found == sent || found == 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_memory_is_read_into_a_gpu_over_the_next_transport() {
    let mut config = EngineConfig::default();
    config.protocols = "local,tcp".parse().unwrap();
    let engine = Engine::start(config).await.unwrap();
    let mut offered = Buffer::new(engine.make_public(Host.memory(4)), Access::ReadOnly);
    offered.copy_in(0, b"page").unwrap();
    engine.register(&[offered.region().clone()]).await.unwrap();
    let peer = engine.open(engine.name()).await.unwrap();

    for (place, protocol) in [(Host, Protocol::Local), (Gpu(0), Protocol::Tcp)] {
        let read = Request::read(place.allocate(4, Access::Local), offered.addr());
        let outcomes = peer.submit(vec![read]).await;
        assert_eq!(outcomes[0].protocol(), Some(protocol));
        assert_eq!(succeeded(outcomes)[0].to_vec().unwrap(), b"page");
    }
}
