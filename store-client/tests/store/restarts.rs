//! Masters that are killed or deposed under their clients and donors.

use std::time::{Duration, Instant};

use store_client::{Error, PutOptions, RemoveOptions, Source, Stored};
use store_master::Master;
use store_protocol::limits::HANDSHAKE_TIMEOUT;
use store_protocol::{Call, FromMaster, Reason, Reply, Swept, Welcome};
use te_net::{Listener, PortSpec};
use te_testkit::{Port, Process, Redis, TIMEOUT, eventually_async, pattern};
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;
use transfer_engine::metadata::{Election, MasterAddress};

use crate::cluster::*;

/// Enough for the donors of a busy machine to report, and for their guards to run out.
pub(crate) const RECOVERY_WAIT: Duration = Duration::from_secs(3);

pub(crate) fn spawn_master(address: &str, recovery_wait: Duration) -> Process {
    let args = [address.to_owned(), recovery_wait.as_millis().to_string()];
    let mut process = Process::role(master, args);
    block_in_place(|| process.wait_for_line("serving"));
    process
}

te_testkit::role!(master);
fn master(args: &[String]) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut config = master_config();
    config.recovery_wait = Duration::from_millis(args[1].parse().unwrap());
    let _master = runtime.block_on(Master::start(&args[0], config)).unwrap();
    println!("serving");
    std::io::stdin().lines().count();
}

/// A store's first master, and its address, which stays reserved for its successors.
pub(crate) fn first_master() -> (Process, String, Port) {
    let port = Port::reserve();
    let address = port.address().to_string();
    (spawn_master(&address, Duration::ZERO), address, port)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_master_loses_none_of_20_000_keys() {
    const KEYS: u64 = 20_000;
    const LEN: usize = 64;
    let (mut master, address, _port) = first_master();
    let _donors = [0; 2].map(|_| spawn_donor(&address, 2048));
    let client = &connect(&address, client_config()).await;
    let blanks = async || blank(client, KEYS as usize * LEN).await.into_chunks(LEN);
    let (all, mut values) = (keys(0..KEYS), blanks().await.collect::<Vec<_>>());
    for (seed, value) in (0..).zip(&mut values) {
        pattern(seed, 0, value.bytes_mut().unwrap());
    }
    for put in client.batch_put(&all, values, &PutOptions::default()).await {
        put.result.unwrap();
    }

    master.kill();
    let _master = spawn_master(&address, RECOVERY_WAIT);
    let gets = client.batch_get(&all, blanks().await).await;
    for seed in 0..KEYS {
        assert_found(&gets[seed as usize], seed, LEN);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_sleeps_through_a_restart_brings_back_nothing_removed_or_replaced() {
    let (mut master, address, _port) = first_master();
    let away = spawn_donor(&address, 16);
    let client = &connect(&address, client_config()).await;
    store(client, 0..8, 1).await;
    let _other = spawn_donor(&address, 16);
    // Until the next round is saved, the roster says that the first donor may vouch alone, and no
    // remove may skip it. A further join waits for that round.
    lend(engine().await, &address, PAGE).await.shutdown().await;

    away.freeze();
    master.kill();
    let mut master = spawn_master(&address, Duration::ZERO);
    assert_fails!(client.remove(key(0)).await, Error::NotFound);
    upsert(client, &key(1), 101, PAGE).await;
    upsert(client, &key(2), 102, PAGE).await;
    client.remove(key(2)).await.unwrap();

    let check = async || {
        check_pages(client, 3..8).await;
        assert_fails!(get_page(client, 0).await.result, Error::NotFound);
        assert_found(&get_page(client, 1).await, 101, PAGE);
        assert_fails!(get_page(client, 2).await.result, Error::NotFound);
    };
    away.thaw();
    eventually_async(TIMEOUT, async || client.exists(key(7)).await.unwrap()).await;
    check().await;

    // A put that it has committed shows that it has carried out the orders before.
    let on_both = async || {
        let (values, options) = ([value(client, 8, PAGE).await], PutOptions::default());
        let options = options.replicas(2).replace(true);
        let put = client.batch_put(&keys([8]), values, &options).await;
        matches!(put[0].result, Ok(Stored::Written { replicas: 2, .. }))
    };
    eventually_async(TIMEOUT, on_both).await;
    master.kill();
    let _master = spawn_master(&address, RECOVERY_WAIT);
    check().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_wait_for_a_killed_master_s_successor_and_find_the_store_as_it_was() {
    let (mut master, address, _port) = first_master();
    let _donors = [0; 2].map(|_| spawn_donor(&address, 128));
    let mut config = client_config();
    (config.hot_cache_bytes, config.hot_cache_admit_after) = (4 * PAGE, 1);
    let (client, cached) = (
        &connect(&address, client_config()).await,
        &connect(&address, config).await,
    );
    store(client, 0..50, 2).await;
    store(client, 50..100, 1).await;
    client.remove(key(0)).await.unwrap();
    check_pages(cached, 1..2).await;
    check_pages(cached, 3..4).await;
    let session = client.begin_reads(&keys([1, 3])).await;
    upsert(client, &key(1), 101, PAGE).await;

    master.kill();
    let restart = async {
        tokio::time::sleep(SHORT).await;
        let address = address.clone();
        tokio::task::spawn_blocking(move || spawn_master(&address, RECOVERY_WAIT)).await
    };
    let (fresh, mut values) = (keys(100..110), Vec::new());
    for seed in 100..110 {
        values.push(value(client, seed, PAGE).await);
    }
    let twice = PutOptions::default().replicas(2);
    let (removed, (), puts, _master) = tokio::join!(
        client.remove(key(2)),
        check_pages(client, 3..100),
        client.batch_put(&fresh, values, &twice),
        restart
    );
    removed.unwrap();
    for put in puts {
        assert!(matches!(put.result.unwrap(), Stored::Written { .. }));
    }
    // Each donor takes puts again at the end of its own last guard, so a second copy may come later.
    let on_both = async || {
        let mut stats = client.batch_stat(&fresh).await.into_iter();
        stats.all(|it| it.unwrap().segments.len() == 2)
    };
    eventually_async(TIMEOUT, on_both).await;

    check_pages(client, 3..110).await;
    assert_fails!(get_page(client, 0).await.result, Error::NotFound);
    assert_fails!(get_page(client, 2).await.result, Error::NotFound);
    assert_eq!(
        get_page(cached, 3).await.result.unwrap().source,
        Source::HotCache
    );
    assert_found(&get_page(cached, 1).await, 101, PAGE);
    let targets = blank_pages(client, 2).await.into_iter().map(|it| [(it, 0)]);
    let ranges = session.batch_read(&keys([1, 3]), targets).await;
    assert_fails!(ranges[0].result, Error::VersionGone);
    assert_found(&ranges[1], 3, PAGE);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_goes_on_handing_over_under_the_next_master() {
    let (mut master, address, _port) = first_master();
    let leaving = lend(engine().await, &address, 16 * PAGE).await;
    let client = &connect(&address, client_config()).await;
    store(client, 0..16, 1).await;
    let _staying = spawn_donor(&address, 16);

    master.freeze();
    let handing_over = tokio::spawn(async move { leaving.hand_over(TIMEOUT).await });
    tokio::time::sleep(SHORT).await;
    master.kill();
    let _master = spawn_master(&address, RECOVERY_WAIT);
    assert_eq!(handing_over.await.unwrap().lost_objects, Some(0));
    check_pages(client, 0..16).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_wait_out_a_master_that_is_frozen_until_its_donors_hang_up() {
    let (master, address, _port) = first_master();
    let donor = lend(engine().await, &address, 16 * PAGE).await;
    let client = &connect(&address, client_config()).await;
    store(client, 0..8, 1).await;

    master.freeze();
    eventually_async(TIMEOUT, async || !donor.is_joined()).await;
    let thaw = async {
        tokio::time::sleep(SHORT).await;
        master.thaw();
    };
    tokio::join!(store(client, 8..16, 1), thaw);
    check_pages(client, 0..16).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_engine_whose_donor_left_unheard_can_lend_to_the_same_master_again() {
    let (master, address, _port) = first_master();
    let (lender, client) = (engine().await, &connect(&address, client_config()).await);
    let donor = lend(lender.clone(), &address, PAGE).await;
    store(client, [1], 1).await;

    master.freeze();
    assert_eq!(donor.shutdown().await.lost_objects, None);
    master.thaw();
    let _donor = lend(lender, &address, PAGE).await;
    store(client, [2], 1).await;
    check_pages(client, 2..3).await;
    assert_fails!(get_page(client, 1).await.result, Error::NotFound);
}

const TERM: Duration = Duration::from_secs(1);

/// Keeps `address` elected.
async fn lead(venue: MasterAddress, address: String) {
    let election = Election::enter(&venue, &address, TERM);
    let election = election.await.unwrap();
    loop {
        let term = election.campaign().await;
        while term.renewed().await.is_some() {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_and_dials_that_wait_for_a_frozen_master_move_to_the_next_leader() {
    let (redis, ports) = (Redis::start(), [Port::reserve(), Port::reserve()]);
    let [old, new] = ports.each_ref().map(|port| port.address().to_string());
    let venue: MasterAddress = redis.url().parse().unwrap();
    let lead = |address: &String| {
        AbortOnDropHandle::new(tokio::spawn(lead(venue.clone(), address.clone())))
    };
    let (frozen, term) = (spawn_master(&old, Duration::ZERO), lead(&old));
    let _donor = spawn_donor(&redis.url(), 16);
    let client = &connect(&redis.url(), client_config()).await;
    store(client, 0..8, 1).await;

    frozen.freeze();
    let dial = async {
        let started = Instant::now();
        connect(&redis.url(), client_config()).await;
        assert!(started.elapsed() < HANDSHAKE_TIMEOUT);
    };
    let take_over = async {
        tokio::time::sleep(SHORT).await;
        drop(term);
        // Its wait starts before the old term has run out.
        (spawn_master(&new, RECOVERY_WAIT + TERM), lead(&new))
    };
    let ((), (), (), _leader) = tokio::join!(
        check_pages(client, 0..8),
        store(client, 8..16, 1),
        dial,
        take_over
    );
    check_pages(client, 0..16).await;
}

#[tokio::test]
async fn a_sweep_starts_again_at_the_master_that_follows_a_deposed_one() {
    let spec = PortSpec {
        name: "a scripted master",
        max_connections: 8,
    };
    let listener = Listener::bind(spec, "127.0.0.1:0", Default::default());
    let listener = listener.await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let swept = |next| {
        Reply::Swept(Swept {
            removed: 1,
            next,
            ..Swept::default()
        })
    };
    let scripts = [
        vec![
            swept(Some(700)),
            Reply::refusal(Reason::NotLeader, "deposed"),
        ],
        vec![swept(None), swept(Some(5)), swept(None)],
    ];
    let masters = async {
        let (mut cursors, mut connections) = (Vec::new(), Vec::new());
        for script in scripts {
            let (stream, caller) = listener.accept().await;
            let greeting = store_protocol::accept(stream, &caller, |_| Ok(Welcome::default()));
            let (sender, mut receiver) = greeting.await.unwrap();
            let mut replies = script.into_iter().peekable();
            while replies.peek().is_some() {
                let message = receiver.next().await.unwrap();
                if let Some(Call::Sweep(sweep)) = message.call {
                    cursors.push(sweep.from);
                    let reply = FromMaster::new(message.id, replies.next().unwrap());
                    sender.send(&reply).unwrap();
                }
            }
            connections.push((sender, receiver));
        }
        (cursors, connections)
    };
    let removal = async {
        let client = connect(&address, client_config()).await;
        client.remove_all(&RemoveOptions::default()).await.unwrap()
    };
    let both = tokio::time::timeout(TIMEOUT, async { tokio::join!(masters, removal) });
    let ((cursors, _), removed) = both.await.unwrap();
    assert_eq!((cursors, removed), (vec![0, 700, 700, 0, 5], 4));
}
