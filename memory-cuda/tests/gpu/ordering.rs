//! Copies wait for what the application has queued on the default stream, and for nothing else.
//!
//! Holding that stream up concerns a whole process, so each case has one of its own.

use std::{thread, time::Duration};

use te_testkit::{Process, gpu::late_fill};

use crate::{Place::*, *};

const LEN: usize = 1 << 20;
/// Far longer than a transfer takes that does not wait.
const WHILE: Duration = Duration::from_millis(200);

#[test]
fn a_kernel_on_the_default_stream_runs_before_the_transfer_that_follows_it() {
    for protocols in ["tcp", "local,tcp"] {
        assert_succeeds(Process::role(application, [protocols]));
    }
}

te_testkit::role!(application);
#[tokio::main]
async fn application(args: &[String]) {
    let (near, far) = (engine_with(&args[0]).await, engine_with(&args[0]).await);
    let peer = near.open(far.name()).await.unwrap();
    for (local, remote) in [(Gpu(0), Lent), (Host, Gpu(0))] {
        for operation in [Operation::Read, Operation::Write] {
            let buffer = local.filled(&near, 1, LEN, Access::Local).await;
            let offered = remote.filled(&far, 2, LEN, Access::ReadWrite).await;
            let is_local = buffer.region().device().is_some();
            let tensor = if is_local { &buffer } else { &offered };

            let kernel = late_fill(0, tensor.addr(), 7, LEN);
            let transfer = peer.submit(vec![Request::new(operation, buffer, offered.addr())]);
            thread::sleep(WHILE);
            drop(kernel);

            let buffer = succeeded(transfer.await).remove(0);
            let (destination, seed) = match operation {
                Operation::Read => (&buffer, 2),
                Operation::Write => (&offered, 1),
            };
            if is_local == (operation == Operation::Write) {
                let is_filled = destination.to_vec().unwrap() == [7; LEN];
                assert!(is_filled, "a {operation} overtook the kernel");
            } else {
                assert_filled(destination, seed);
            }
        }
    }

    let tensor = Gpu(0).allocate(LEN, Access::Local);
    let kernel = late_fill(0, tensor.addr(), 7, LEN);
    let copy = thread::spawn(move || tensor.to_vec().unwrap());
    thread::sleep(WHILE);
    drop(kernel);
    assert!(copy.join().unwrap() == [7; LEN]);
}

#[test]
fn a_busy_default_stream_holds_up_neither_the_runtime_nor_a_cancel() {
    assert_succeeds(Process::role(busy_application, [""; 0]));
}

te_testkit::role!(busy_application);
#[tokio::main(flavor = "current_thread")]
async fn busy_application(_: &[String]) {
    // A real driver may wait for the whole GPU to load the kernel.
    cuda().capabilities(0).unwrap();
    let engine = engine_with("local,tcp").await;
    let offered = Lent.filled(&engine, 1, LEN, Access::ReadOnly).await;
    let peer = engine.open(engine.name()).await.unwrap();
    let read = |buffer| peer.submit(vec![Request::read(buffer, offered.addr())]);

    let tensor = Gpu(0).allocate(LEN, Access::Local);
    let kernel = late_fill(0, tensor.addr(), 7, LEN);
    let waiting = read(tensor);
    assert_filled(
        &succeeded(read(Host.allocate(LEN, Access::Local)).await)[0],
        1,
    );
    waiting.cancel();
    let outcome = waiting.await.remove(0);
    assert!(matches!(outcome.result(), Err(Error::Cancelled)));
    drop(kernel);
    assert!(outcome.buffer().to_vec().unwrap() == [7; LEN]);
}
