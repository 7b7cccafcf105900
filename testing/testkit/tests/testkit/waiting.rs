use std::time::Duration;

use te_testkit::{TIMEOUT, eventually, eventually_async};

const BRIEFLY: Duration = Duration::from_millis(20);

#[tokio::test]
async fn a_check_is_repeated_until_it_holds() {
    let mut calls = 0;
    eventually_async(TIMEOUT, async || {
        calls += 1;
        calls == 3
    })
    .await;
    assert_eq!(calls, 3);
}

#[test]
#[should_panic(expected = "still false")]
fn a_check_that_never_holds_panics() {
    eventually(BRIEFLY, || false);
}

#[tokio::test]
#[should_panic(expected = "still false")]
async fn a_check_that_hangs_panics() {
    eventually_async(BRIEFLY, std::future::pending).await;
}
