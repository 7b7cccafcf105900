//! What takes a GPU that can be stopped, broken or taken away.

use std::{
    env, fs, iter,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::Command,
    thread,
    time::Duration,
};

use te_testkit::{
    Process, eventually_async,
    gpu::{Copies, set_copies},
};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};

use crate::{Place::*, *};

const LEN: usize = 3 << 20;
const PROTOCOLS: [&str; 2] = ["tcp", "local,tcp"];
/// Longer than the grace of `unregister`, and than a cancel takes.
const WHILE: Duration = Duration::from_millis(400);

/// Returns once `gpu` has copies waiting, and whatever does not wait for them has had time to end.
async fn stuck(gpu: u32) {
    eventually_async(TIMEOUT, async || set_copies(gpu, Copies::Wait) > 0).await;
    sleep(WHILE).await;
}

/// The runtime has one thread, which nothing may block while the GPU is stuck.
#[tokio::test]
async fn no_outcome_comes_while_a_copy_is_running() {
    for protocols in PROTOCOLS {
        await_stuck_copies(&engine_with(protocols).await, &engine_with(protocols).await).await;
    }
}

async fn await_stuck_copies(near: &Engine, far: &Engine) {
    const GPU: u32 = 4;
    let peer = near.open(far.name()).await.unwrap();
    for (local, remote, operation, is_cancelled) in [
        (Host, Gpu(GPU), Operation::Write, false),
        (Gpu(GPU), Lent, Operation::Read, false),
        (Gpu(GPU), Lent, Operation::Read, true),
        (Gpu(GPU), Host, Operation::Write, true),
    ] {
        let offered = remote.filled(far, 1, 1000, Access::ReadWrite).await;
        let buffer = local.filled(near, 2, 1000, Access::Local).await;
        set_copies(GPU, Copies::Wait);
        let future = peer.submit(vec![Request::new(operation, buffer, offered.addr())]);
        stuck(GPU).await;
        if is_cancelled {
            future.cancel();
            sleep(WHILE).await;
        }
        let was_ready = future.is_ready();
        set_copies(GPU, Copies::Run);
        assert!(!was_ready, "{operation:?} between {local:?} and {remote:?}");
        let outcome = future.await.remove(0);
        assert!(is_cancelled || outcome.result().is_ok());
        if outcome.result().is_ok() {
            assert!(outcome.buffer().to_vec().unwrap() == offered.to_vec().unwrap());
        }
    }
}

#[tokio::test]
async fn fencing_and_unregistering_wait_for_copies() {
    const GPU: u32 = 5;
    for (protocols, is_fence) in PROTOCOLS
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let (near, far) = (engine_with(protocols).await, engine_with(protocols).await);
        let offered = Gpu(GPU).blank(&far, 1000, Access::ReadWrite).await;
        let source = Host.filled(&near, 1, 1000, Access::Local).await;
        let (peer, token) = (
            near.open(far.name()).await.unwrap(),
            LinkToken {
                epoch: 1,
                serial: 1,
            },
        );
        let peer = peer.with_token(token).unwrap();
        set_copies(GPU, Copies::Wait);
        let _write = peer.submit(vec![Request::write(source, offered.addr())]);
        stuck(GPU).await;

        let regions = [offered.region().clone()];
        let barrier = tokio::spawn(async move {
            match is_fence {
                true => far.fence(token).await.unwrap(),
                false => far.unregister(&regions).await.unwrap(),
            }
        });
        sleep(WHILE).await;
        let was_finished = barrier.is_finished();
        set_copies(GPU, Copies::Run);
        barrier.await.unwrap();
        assert!(!was_finished);
        assert_filled(&offered, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_copy_fails_its_request_and_the_link_lives_on() {
    for protocols in PROTOCOLS {
        fail_copies(&engine_with(protocols).await, &engine_with(protocols).await).await;
    }
}

async fn fail_copies(near: &Engine, far: &Engine) {
    const GPU: u32 = 6;
    let peer = near.open(far.name()).await.unwrap();
    for (local, remote) in [(Gpu(GPU), Lent), (Host, Gpu(GPU))] {
        for (operation, seed) in [(Operation::Read, 1), (Operation::Write, 2)] {
            let offered = remote.filled(far, 1, LEN, Access::ReadWrite).await;
            let buffer = local.filled(near, 2, LEN, Access::Local).await;
            let request = Request::new(operation, buffer, offered.addr());
            set_copies(GPU, Copies::Fail);
            let failed = peer.submit(vec![request]).await.remove(0);
            set_copies(GPU, Copies::Run);
            let error = failed.result().unwrap_err();
            match local {
                Gpu(_) => assert!(
                    error.to_string().contains("GPU 6: CUDA_ERROR_ECC"),
                    "{error}"
                ),
                Host | Lent => assert!(
                    matches!(error.reason(), Error::Unreachable { .. }),
                    "{error}"
                ),
            }

            let again = succeeded(peer.submit(vec![failed.into_request()]).await);
            assert_filled(&again[0], seed);
            assert_filled(&offered, seed);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_go_on_while_stalled_peers_hold_every_stage() {
    const GPU: u32 = 7;
    let (near, far) = (start_engine().await, start_engine().await);
    let peer = near.open(far.name()).await.unwrap();
    let offered = Gpu(GPU).blank(&far, LEN, Access::ReadWrite).await;

    // Asks for far more than a socket holds, and reads none of it.
    let stalled = TcpStream::connect(("127.0.0.1", peer.descriptor().tcp_data_port));
    let mut stalled = stalled.await.unwrap();
    let read = [LEN as u64, offered.addr(), 0x80].map(u64::to_le_bytes);
    stalled.write_all(&read.concat().repeat(100)).await.unwrap();
    stalled.readable().await.unwrap();
    sleep(WHILE).await;
    let stage = || copy::Stage::new(offered.region().queue().unwrap()).unwrap();
    let is_whole = |mut stage: copy::Stage| (stage.spare().len() == 4 << 20).then_some(stage);
    let stages: Vec<_> = iter::from_fn(|| is_whole(stage())).collect();
    assert_eq!(stages.len(), 63);

    let source = Gpu(GPU).filled(&near, 1, LEN, Access::Local).await;
    let target = Gpu(GPU).blank(&near, LEN, Access::Local).await;
    for request in [
        Request::write(source, offered.addr()),
        Request::read(target, offered.addr()),
    ] {
        assert_filled(&succeeded(peer.submit(vec![request]).await)[0], 1);
    }
    far.unregister(&[offered.region().clone()]).await.unwrap();
}

#[test]
fn a_copy_waits_for_a_capture_that_bars_the_default_stream_and_does_not_spoil_it() {
    assert_succeeds(Process::role(capturer, [""]));
}

#[test]
fn a_forked_child_is_told_that_it_cannot_copy() {
    assert_succeeds(Process::role(forker, [""]));
}

#[test]
fn the_driver_is_found_on_the_library_path_and_only_when_asked_for() {
    for (count, expected) in [("3", "3 GPUs"), ("0", "the driver sees no GPU")] {
        Process::role(loader, [count]).wait_for_line(expected);
    }
}

#[test]
fn a_machine_without_a_driver_is_told_so() {
    let expected = match Process::role(has_driver, [""]).wait().success() {
        true => "GPU",
        false => "GPU memory needs the NVIDIA driver",
    };
    Process::role(loader, [""]).wait_for_line(expected);
}

#[test]
fn the_host_faults_on_device_memory_unless_it_is_left_open() {
    let touch = |host_access| Process::role(toucher, [host_access]).wait();
    assert_eq!(touch("0").signal(), Some(libc::SIGSEGV));
    assert!(touch("1").success());
}

/// Starts this process again with the stand-in on its library path, and `variable` set.
fn restart_with(variable: &str, value: &str) {
    if env::var_os(variable).is_none() {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(env::args().skip(1)).env(variable, value);
        panic!("{}", gpu::provide(&mut command).exec());
    }
}

te_testkit::role!(capturer);
fn capturer(_: &[String]) {
    let mut tensor = Gpu(0).allocate(4, Access::Local);
    gpu::set_capturing(0, true);
    let copy = thread::spawn(move || tensor.copy_in(0, b"page").and_then(|()| tensor.to_vec()));
    thread::sleep(WHILE);
    assert!(!copy.is_finished() && !gpu::set_capturing(0, false));
    assert_eq!(copy.join().unwrap().unwrap(), b"page");
}

te_testkit::role!(forker);
fn forker(_: &[String]) {
    let (tensor, mut status) = (Gpu(0).allocate(4, Access::Local), -1);
    tensor.to_vec().unwrap();
    // SAFETY: the child takes no lock but the allocator's, which survives a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_told = tensor
                .to_vec()
                .is_err_and(|it| it.to_string().contains("forked"));
            libc::_exit((!is_told).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

te_testkit::role!(loader);
fn loader(args: &[String]) {
    if !args[0].is_empty() {
        restart_with(gpu::COUNT, &args[0]);
    }
    assert_eq!(memory_cuda::gpu_of(0x1000).unwrap(), None);
    assert!(
        !fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains("libcuda")
    );
    match Cuda::load() {
        Ok(cuda) => println!("{} GPUs", cuda.device_count()),
        Err(error) => println!("{error}"),
    }
}

te_testkit::role!(has_driver);
fn has_driver(_: &[String]) {
    // SAFETY: the name is a C string, and the driver may be loaded at any time.
    assert!(!unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null());
}

te_testkit::role!(toucher);
fn toucher(args: &[String]) {
    restart_with(gpu::HOST_ACCESS, &args[0]);
    let mut buffer = Gpu(0).allocate(2 << 30, Access::Local);
    buffer.copy_in(0, &[7]).unwrap();
    // SAFETY: the address is mapped. Where it is not readable, the fault ends this process.
    assert_eq!(unsafe { (buffer.addr() as *const u8).read_volatile() }, 7);
}
