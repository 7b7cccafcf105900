//! Transfers between engines.

use tokio::{io::AsyncReadExt, net::TcpListener};
use transport_tcp::{TcpConfig, TcpTransport};

use crate::{
    Place::*,
    paged::{Cache, Shape},
    *,
};

#[tokio::test(flavor = "multi_thread")]
async fn pages_of_any_size_move_between_host_and_device_memory() {
    let [near, far, own] = [(); 3].map(|()| engine_with("local,tcp"));
    move_pages(&start_engine().await, &start_engine().await).await;
    move_pages(&near.await, &far.await).await;
    let own = own.await;
    move_pages(&own, &own).await;
}

async fn move_pages(near: &Engine, far: &Engine) {
    const LEN: usize = (3 << 20) + 17;
    let peer = near.open(far.name()).await.unwrap();
    for (local, remote) in [
        (Gpu(0), Lent),
        (Gpu(0), Host),
        (Host, Gpu(0)),
        (Gpu(0), Gpu(1)),
    ] {
        for page in [1000, 70_000, LEN] {
            let offered = remote.blank(far, LEN, Access::ReadWrite).await;
            let transfer = async |operation, buffer: Buffer| {
                let addrs = (offered.addr()..).step_by(page);
                let pages = buffer.into_chunks(page).zip(addrs);
                let requests = pages.map(|(page, addr)| Request::new(operation, page, addr));
                let pages = succeeded(peer.submit(requests.collect()).await).into_iter();
                let join = |mut whole: Buffer, page| whole.join(page).map(|()| whole).unwrap();
                pages.reduce(join).unwrap()
            };
            let (seed, blank) = (page as u64, local.blank(near, LEN, Access::Local).await);
            let source = local.filled(near, seed, LEN, Access::Local).await;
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
async fn the_pieces_of_an_object_travel_as_one_frame() {
    let shape = Shape {
        keys: 1,
        ..Shape::SHORT_PIECES
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut descriptor = SegmentDescriptor::default();
    descriptor.tcp_data_host = "127.0.0.1".into();
    descriptor.tcp_data_port = listener.local_addr().unwrap().port();
    let tcp = TcpTransport::bind(&Identity::new("near"), TcpConfig::default()).await;
    let (tcp, engine) = (tcp.unwrap(), start_engine().await);

    for place in [Gpu(0), Host] {
        let object = Cache::new(&engine, place, shape, Some(1))
            .await
            .blocks
            .remove(0);
        let bytes: Vec<_> = object.iter().flat_map(|it| it.to_vec().unwrap()).collect();
        let link = tcp.open(Remote::new(descriptor.clone())).unwrap();
        let _write = link.transfer(vec![Request::write(object, 0x1000)]);

        let header = [shape.len() as u64, 0x1000, 1].map(u64::to_le_bytes);
        let expected = [header.as_flattened(), &bytes].concat();
        let (mut stream, mut frame) = (listener.accept().await.unwrap().0, vec![0; expected.len()]);
        stream.read_exact(&mut frame).await.unwrap();
        assert!(frame == expected, "from {place:?}");
    }
}
