//! The two-phase get and `AsyncGetContext`.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use store_client::{AsyncGetContext, Error, WaitError};
use te_testkit::{Process, TIMEOUT, eventually_async};
use tokio::task::block_in_place;

use crate::cluster::*;
use crate::relay::Relay;

const SLOW: u64 = 1;
const FAST: u64 = 2;

/// A store in which the donor of [`SLOW`] is frozen, and that of [`FAST`] is not.
async fn half_frozen() -> (Cluster, Process) {
    let mut cluster = Cluster::start(long_timeouts_config(), &[]).await;
    let frozen = cluster.spawn_donor(1).await;
    store(&cluster.client, [SLOW], 1).await;
    cluster.add_donor(1).await;
    store(&cluster.client, [FAST], 1).await;
    frozen.freeze();
    (cluster, frozen)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fast_get_is_returned_while_an_earlier_one_is_still_stalled() {
    let (cluster, frozen) = half_frozen().await;
    let stranger = connect(&cluster.address, client_config()).await;
    // The first client has connections to the frozen donor, and the second has yet to open it.
    let mut stalled = Vec::new();
    for client in [&cluster.client, &stranger] {
        let context = AsyncGetContext::new(client, 2);
        let slow = context
            .submit(&keys([SLOW]), blank_pages(client, 1).await)
            .unwrap();
        let fast = context
            .submit(&keys([FAST]), blank_pages(client, 1).await)
            .unwrap();

        let first = context.wait_any(None).await.unwrap();
        assert_eq!(first.token, fast);
        assert_pages(&first.outcomes, [FAST]);
        assert_fails!(context.wait_any(Some(SHORT)).await, WaitError::TimedOut);
        assert_eq!(context.in_flight(), 1);
        stalled.push((context, slow));
    }

    frozen.thaw();
    for (context, slow) in stalled {
        let second = block_in_place(|| context.wait_any_blocking(None)).unwrap();
        assert_eq!(second.token, slow);
        assert_pages(&second.outcomes, [SLOW]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_submitted_get_becomes_ready_without_being_polled() {
    let (cluster, frozen) = half_frozen().await;
    let client = &connect(&cluster.address, client_config()).await;
    let state = client
        .batch_get_submit(&keys([SLOW, FAST]), blank_pages(client, 2).await)
        .await;
    assert!(!state.is_ready());

    frozen.thaw();
    eventually_async(TIMEOUT, async || state.is_ready()).await;
    assert_pages(&client.batch_get_complete(state).await, [SLOW, FAST]);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_threads_are_refused_exactly_when_the_context_is_full() {
    const THREADS: usize = 8;
    const ROOM: usize = 5;
    let cluster = Cluster::start(master_config(), &[1]).await;
    let client = &cluster.client;
    store(client, [1], 1).await;
    let (context, start) = (AsyncGetContext::new(client, ROOM), Barrier::new(THREADS));

    for _ in 0..20 {
        let pages = blank_pages(client, THREADS).await;
        let race = |page| {
            start.wait();
            let submitted = context.submit(&keys([1]), [page]);
            let refusal = submitted.as_ref().err();
            assert!(refusal.is_none_or(|full| full.targets[0].total_len() == PAGE));
            start.wait();
            (submitted.ok(), context.wait_any_blocking(None).ok())
        };
        let (submitted, collected): (Vec<_>, Vec<_>) = block_in_place(|| {
            thread::scope(|scope| {
                let threads: Vec<_> = pages
                    .into_iter()
                    .map(|it| scope.spawn(|| race(it)))
                    .collect();
                threads.into_iter().map(|it| it.join().unwrap()).unzip()
            })
        });

        let submitted: BTreeSet<_> = submitted.into_iter().flatten().collect();
        let collected: Vec<_> = collected.into_iter().flatten().collect();
        assert_eq!((submitted.len(), collected.len()), (ROOM, ROOM));
        assert_eq!(submitted, collected.iter().map(|it| it.token).collect());
        collected
            .iter()
            .for_each(|it| assert_pages(&it.outcomes, [1]));
        assert_eq!(context.in_flight(), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_context_says_so_at_once_unless_a_timeout_lets_it_wait_for_a_submit() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let client = &cluster.client;
    store(client, [1], 1).await;
    let context = AsyncGetContext::new(client, 1);
    assert_fails!(context.wait_any(None).await, WaitError::Idle);
    assert_fails!(context.wait_any_blocking(None), WaitError::Idle);
    assert_fails!(
        context.wait_any_blocking(Some(Duration::ZERO)),
        WaitError::TimedOut
    );

    let later = async {
        context
            .submit(&keys([1, 7]), blank_pages(client, 2).await)
            .unwrap()
    };
    let (completed, token) = tokio::join!(biased; context.wait_any(Some(Duration::MAX)), later);
    let completed = completed.unwrap();
    assert_eq!(completed.token, token);
    assert_found(&completed.outcomes[0], 1, PAGE);
    assert_fails!(completed.outcomes[1].result, Error::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_submit_does_not_wait_for_the_master_whose_silence_fails_each_key() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    let mut config = client_config();
    config.timeout = Duration::from_secs(3);
    let (relay, client) = Relay::client(&cluster.address, config).await;
    let context = AsyncGetContext::new(&client, 1);

    relay.shut();
    context
        .submit(&keys([1, 2]), blank_pages(&client, 2).await)
        .unwrap();
    let outcomes = context.wait_any(None).await.unwrap().outcomes;
    assert_eq!(outcomes.len(), 2);
    for outcome in outcomes {
        assert_fails!(outcome.result, Error::TimedOut { .. });
        assert_eq!(outcome.buffers.total_len(), PAGE);
    }
}

#[test]
fn operations_still_end_when_the_runtime_shuts_down() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (cluster, mut pages) = runtime.block_on(async {
        let cluster = Cluster::start(master_config(), &[]).await;
        let pages = blank_pages(&cluster.client, 1).await;
        (cluster, pages)
    });
    let context = AsyncGetContext::new(&cluster.client, 1);
    drop(runtime);

    context.submit(&keys([1]), pages.pop()).unwrap();
    let completed = context.wait_any_blocking(Some(TIMEOUT)).unwrap();
    assert_fails!(completed.outcomes[0].result, Error::Closed);
}
