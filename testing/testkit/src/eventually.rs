//! Waiting for a condition that nothing announces.

use std::panic::Location;
use std::time::{Duration, Instant};

/// The limit for what should be quick: long enough for a loaded machine or an emulated CPU.
pub const TIMEOUT: Duration = Duration::from_secs(60);

const PAUSE: Duration = Duration::from_millis(10);

/// Calls `check` until it returns true, and panics if `deadline` passes first.
#[track_caller]
pub fn eventually(deadline: Duration, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < deadline, "still false after {deadline:?}");
        std::thread::sleep(PAUSE);
    }
}

/// [`eventually`] for an async `check`. The deadline also ends a check that hangs.
#[track_caller]
pub fn eventually_async(
    deadline: Duration,
    mut check: impl AsyncFnMut() -> bool,
) -> impl Future<Output = ()> {
    let caller = Location::caller();
    async move {
        let checks = async {
            while !check().await {
                tokio::time::sleep(PAUSE).await;
            }
        };
        let outcome = tokio::time::timeout(deadline, checks).await;
        assert!(outcome.is_ok(), "{caller}: still false after {deadline:?}");
    }
}
