//! What the targets share.

use std::{
    io::Write,
    net::{self, Shutdown},
    os::{fd::OwnedFd, unix},
    sync::LazyLock,
};

use arbitrary::Arbitrary;
use tokio::{
    io,
    net::{TcpStream, UnixStream},
    runtime::{self, Runtime},
};

/// What a socket takes with nobody reading.
const MAX_INPUT_LEN: usize = 128 << 10;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| (runtime::Builder::new_current_thread().enable_all().build()).unwrap());

/// Makes a program of `|input: Type| check`. Under `cargo xtask fuzz` libFuzzer drives it.
/// Otherwise it runs the inputs in the files that its arguments name.
#[macro_export]
macro_rules! fuzz_target {
    (|$input:ident: $type:ty| $check:expr) => {
        fn check($input: $type) {
            $check
        }

        fn run(bytes: &[u8]) {
            let bytes = arbitrary::Unstructured::new(bytes);
            let _ = arbitrary::Arbitrary::arbitrary_take_rest(bytes).map(check);
        }

        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run(bytes));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut files = std::env::args_os().skip(1);
            files.try_for_each(|file| std::fs::read(file).map(|bytes| run(&bytes)))
        }
    };
}

/// Runs `work` on a stream whose peer sends `input`, sends no more, and reads all that comes.
///
/// It is really a Unix socket: TCP connections would soon use up the host's ports.
pub fn with_stream<T>(input: &[u8], work: impl AsyncFnOnce(TcpStream) -> T) -> T {
    with_pair(input, async |ours, mut theirs| {
        let ours = OwnedFd::from(ours.into_std().unwrap());
        let ours = TcpStream::from_std(net::TcpStream::from(ours)).unwrap();
        let drain = async move { io::copy(&mut theirs, &mut io::sink()).await };
        tokio::join!(work(ours), drain).0
    })
}

/// Runs `work` on a socket and on its peer, which has sent `input` and sends no more.
pub fn with_pair<T>(input: &[u8], work: impl AsyncFnOnce(UnixStream, UnixStream) -> T) -> T {
    let (ours, mut theirs) = unix::net::UnixStream::pair().unwrap();
    let input = &input[..input.len().min(MAX_INPUT_LEN)];
    theirs.write_all(input).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    RUNTIME.block_on(async {
        let [ours, theirs] = [ours, theirs].map(|end| {
            end.set_nonblocking(true).unwrap();
            UnixStream::from_std(end).unwrap()
        });
        work(ours, theirs).await
    })
}

/// A number that is likely to be an interesting one.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Small(u8),
    Pages(u8),
    BelowMax(u8),
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Small(number) => number.into(),
            Self::Pages(pages) => u64::from(pages) << 12,
            Self::BelowMax(distance) => u64::MAX - u64::from(distance),
            Self::Any(number) => number,
        }
    }
}
