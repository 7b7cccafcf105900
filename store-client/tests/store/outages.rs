//! An outage is waited for once. The tests of the link have the exact times.

use std::time::{Duration, Instant};

use store_client::{Client, Config, Error};
use store_master::Master;
use store_protocol::limits::MAX_BATCH_KEYS;
use te_testkit::{Port, Process, Relay, TIMEOUT, eventually_async};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::cluster::*;
use crate::restarts::{first_master, spawn_master};

/// More than the default `exists_timeout`.
const LONG: Duration = Duration::from_secs(2);

async fn client_with_timeout(address: &str, timeout: Duration) -> Client {
    let mut config = Config::default();
    config.timeout = timeout;
    connect(address, config).await
}

/// The scheduler's calls must fail far sooner than if each waited a second.
async fn assert_scheduler_s_calls_fail_soon(client: &Client) {
    let (keys, started) = (keys(0..2), Instant::now());
    for _ in 0..7 {
        assert_fails!(client.exists("a").await, Error::MasterUnreachable { .. });
        assert_fails!(
            client.batch_probe(&keys).await[1],
            Error::MasterUnreachable { .. }
        );
        assert_fails!(
            client.leading_hits(&keys).await,
            Error::MasterUnreachable { .. }
        );
    }
    assert!(started.elapsed() < 3 * LONG, "{:?}", started.elapsed());
}

/// Likewise for the other calls of a client whose timeout is [`LONG`].
async fn assert_other_calls_wait_once(client: &Client) {
    let started = Instant::now();
    get_page(client, 1).await.result.unwrap_err();
    assert!(started.elapsed() > LONG / 2, "it did not wait");
    let started = Instant::now();
    // A freeze is dated from the next ping, so a little of the wait may be left.
    get_page(client, 1).await.result.unwrap_err();
    for _ in 0..4 {
        let put = client.put("a", blank(client, 1).await).await;
        assert_fails!(put.result, Error::MasterUnreachable { .. });
        assert_fails!(
            get_page(client, 1).await.result,
            Error::MasterUnreachable { .. }
        );
        assert_fails!(client.remove("a").await, Error::MasterUnreachable { .. });
    }
    assert!(started.elapsed() < 2 * LONG, "{:?}", started.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_scheduler_s_calls_do_not_wait_for_a_dead_master_and_the_first_after_it_works() {
    let (mut master, address, _port) = first_master();
    let client = &client_with_timeout(&address, TIMEOUT).await;
    master.kill();
    assert_scheduler_s_calls_fail_soon(client).await;
    let _master = spawn_master(&address, Duration::ZERO);
    master_is_ready(&address).await;
    client.exists("a").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_scheduler_s_calls_do_not_wait_for_a_frozen_master_and_the_first_after_it_works() {
    let (master, address, _port) = first_master();
    let client = &client_with_timeout(&address, TIMEOUT).await;
    master.freeze();
    assert_scheduler_s_calls_fail_soon(client).await;
    master.thaw();
    master_is_ready(&address).await;
    client.exists("a").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_stays_silent_gives_way_to_a_new_one() {
    let (master, address, _port) = first_master();
    let (_successor, next_address, _next_port) = first_master();
    let relay = Relay::to(address.parse().unwrap());
    let client = &client_with_timeout(&relay.address().to_string(), TIMEOUT).await;
    master.freeze();
    assert_scheduler_s_calls_fail_soon(client).await;
    relay.redirect(next_address.parse().unwrap());
    eventually_async(TIMEOUT, async || client.exists("a").await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_scheduler_s_calls_do_not_wait_for_a_rebuild() {
    let (mut master, address, _port) = first_master();
    let awaited = spawn_donor(&address, 1);
    let client = &client_with_timeout(&address, TIMEOUT).await;
    store(client, [1], 1).await;
    awaited.freeze();
    master.kill();
    let _master = spawn_master(&address, 10 * TIMEOUT);

    client.usage().await.unwrap();
    assert_scheduler_s_calls_fail_soon(client).await;
    let error = client.exists("a").await.unwrap_err();
    assert!(error.to_string().contains("rebuilding"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn other_calls_wait_once_for_a_dead_or_frozen_master() {
    for fault in [Process::kill, |it: &mut Process| it.freeze()] {
        let (mut master, address, _port) = first_master();
        master_is_ready(&address).await;
        let client = &client_with_timeout(&address, LONG).await;
        fault(&mut master);
        assert_other_calls_wait_once(client).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_master_that_is_too_busy_to_answer_anything_is_waited_for() {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let port = Port::reserve();
    let address = port.address().to_string();
    let client = {
        let address = address.clone();
        tokio::spawn(async move { client_with_timeout(&address, TIMEOUT).await })
    };
    let master = runtime.spawn(async move { Master::start(&address, master_config()).await });
    let (_master, client) = (master.await.unwrap().unwrap(), client.await.unwrap());
    eventually_async(TIMEOUT, async || client.exists("a").await.is_ok()).await;

    let (busy, is_busy) = tokio::sync::oneshot::channel();
    runtime.spawn(async move { busy.send(()).map(|()| std::thread::sleep(LONG)) });
    is_busy.await.unwrap();
    let longest = client.batch_exists(&keys(0..MAX_BATCH_KEYS as u64)).await;
    runtime.shutdown_background();
    assert!(
        longest.iter().all(|it| matches!(it, Ok(false))),
        "{:?}",
        longest[0]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_answers_its_master_but_not_this_client_is_waited_for_once() {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let cluster = Cluster::start(master_config(), &[]).await;
    let lender = runtime.spawn(engine()).await.unwrap();
    let _donor = lend(lender, &cluster.address, PAGE).await;
    store(&cluster.client, [1], 1).await;
    let client = &client_with_timeout(&cluster.address, LONG).await;

    // The donor's engine stands still while its runtime's only thread is held.
    let (release, held) = std::sync::mpsc::channel::<()>();
    let (holding, is_holding) = tokio::sync::oneshot::channel();
    runtime.spawn(async move { holding.send(()).map(|()| held.recv()) });
    is_holding.await.unwrap();
    assert_fails!(get_page(client, 1).await.result, Error::Transfer(_));
    let started = Instant::now();
    for _ in 0..4 {
        assert_fails!(get_page(client, 1).await.result, Error::Transfer(_));
    }
    assert!(started.elapsed() < LONG, "{:?}", started.elapsed());

    drop(release);
    eventually_async(TIMEOUT, async || get_page(client, 1).await.result.is_ok()).await;
    runtime.shutdown_background();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_of_the_caller_is_no_outage() {
    let (master, address, _port) = first_master();
    master_is_ready(&address).await;
    let mut caller = Process::role(caller, [address]);
    block_in_place(|| caller.wait_for_line("calling"));

    // The answers that it is waiting for come only after it has woken.
    master.freeze();
    caller.freeze();
    sleep(LONG).await;
    caller.thaw();
    sleep(LONG / 16).await;
    master.thaw();
    let line = block_in_place(|| caller.wait_for_line("ended"));
    assert!(line.contains("well"), "{line}");
}

async fn master_is_ready(address: &str) {
    connect(address, client_config())
        .await
        .exists("a")
        .await
        .unwrap();
}

te_testkit::role!(caller);
fn caller(args: &[String]) {
    let outcome = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = client_with_timeout(&args[0], TIMEOUT).await;
        println!("calling");
        let started = Instant::now();
        while started.elapsed() < LONG + LONG / 2 {
            client.exists("a").await?;
            sleep(Duration::from_millis(5)).await;
        }
        Ok::<_, Error>("well")
    });
    println!("ended {outcome:?}");
}
