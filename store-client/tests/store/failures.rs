//! Donors and masters that die, leave or are not there.

use std::time::Instant;

use store_client::{Client, Error};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{Port, TIMEOUT};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::cluster::*;
use crate::relay::Relay;

#[tokio::test(flavor = "multi_thread")]
async fn a_get_moves_to_another_copy_when_its_donor_is_killed_after_the_lookup() {
    let mut cluster = Cluster::start(master_config(), &[]).await;
    let mut doomed = cluster.spawn_donor(16).await;
    store(&cluster.client, [0], 1).await;
    cluster.add_donor(4).await;
    store(&cluster.client, 1..5, 2).await;
    let (relay, reader) = Relay::client(&cluster.address, client_config()).await;

    let wanted = keys(0..5);
    let get = reader.batch_get(&wanted, blank_pages(&reader, 5).await);
    let kill = async {
        doomed.kill();
        cluster.wait_for_donors(1).await;
    };
    let outcomes = relay.pause(get, kill).await;
    assert_fails!(outcomes[0].result, Error::NotFound);
    assert_pages(&outcomes[1..], 1..5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_moves_to_another_donor_when_its_own_is_killed_after_the_reservation() {
    let mut cluster = Cluster::start(master_config(), &[]).await;
    let mut doomed = cluster.spawn_donor(4).await;
    cluster.add_donor(4).await;
    let (relay, writer) = Relay::client(&cluster.address, client_config()).await;

    relay
        .pause(store(&writer, 0..4, 1), async { doomed.kill() })
        .await;
    assert_pages(
        &writer
            .batch_get(&keys(0..4), blank_pages(&writer, 4).await)
            .await,
        0..4,
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_that_leaves_takes_its_copies_along_and_its_engine_can_lend_again() {
    let cluster = Cluster::start(master_config(), &[]).await;
    let (client, engine) = (&cluster.client, engine().await);
    for seed in 0..3 {
        let donor = lend(engine.clone(), &cluster.address, PAGE).await;
        store(client, [seed], 1).await;
        assert_found(&get_page(client, seed).await, seed, PAGE);
        donor.shutdown().await;
        assert_fails!(get_page(client, seed).await.result, Error::NotFound);
    }
    drop(lend(engine, &cluster.address, PAGE).await);
    cluster.wait_for_donors(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_master_reuses_no_space_that_a_reader_of_the_old_one_may_trust() {
    let config = master_config();
    let Cluster {
        master,
        address,
        donors,
        client,
        _port,
    } = Cluster::start(config.clone(), &[1]).await;
    let last_heard_after = Instant::now();
    store(&client, [1], 1).await;
    let reading = client
        .batch_get_submit(&keys([1]), blank_pages(&client, 1).await)
        .await;

    master.shutdown().await;
    let restart = async {
        tokio::time::sleep(SHORT).await;
        Master::start(&address, config.clone()).await.unwrap()
    };
    let (read, (), _master) = tokio::join!(
        client.batch_get_complete(reading),
        store(&client, [2], 1),
        restart
    );
    assert!(
        last_heard_after.elapsed() >= config.guard,
        "the space was reused too soon"
    );
    if !matches!(read[0].result, Err(Error::NotFound)) {
        assert_pages(&read, [1]);
    }

    assert_eq!(client.usage().await.unwrap().evictions, 1);
    assert_fails!(get_page(&client, 1).await.result, Error::NotFound);
    assert_found(&get_page(&client, 2).await, 2, PAGE);
    assert!(donors[0].is_joined());
    assert_eq!(donors[0].usage().copies, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_absent_master_is_named_once_the_deadline_has_passed() {
    let port = Port::reserve();
    let address = port.address().to_string();
    let mut config = client_config();
    config.timeout = SHORT;
    let error = Client::connect(engine().await, &address, config)
        .await
        .unwrap_err();
    assert!(error.to_string().contains(&address), "{error}");

    let mut config = store_donor::Config::new(PAGE);
    config.join_timeout = SHORT;
    let error = Donor::start(engine().await, &address, config)
        .await
        .unwrap_err();
    assert!(error.to_string().contains(&address), "{error}");
}

#[tokio::test]
async fn a_donor_that_cannot_join_has_withdrawn_its_memory_when_it_says_so() {
    let (port, lender) = (Port::reserve(), engine().await);
    let mut config = store_donor::Config::new(PAGE);
    config.takes_granted_disk = false;
    config.join_timeout = SHORT;
    Donor::start(lender.clone(), &port.address().to_string(), config)
        .await
        .unwrap_err();
    let itself = lender.open(lender.name()).await.unwrap();
    assert!(itself.descriptor().buffers.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_no_master_is_named_without_waiting_for_the_deadline() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut config = client_config();
    config.timeout = 10 * TIMEOUT;
    let stranger = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.write_all(b"-ERR unknown command\r\n").await.unwrap();
        stream
    };
    let (connected, _stream) =
        tokio::join!(Client::connect(engine().await, &address, config), stranger);
    let error = connected.unwrap_err().to_string();
    assert!(error.contains("not part of a kvferry store"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn puts_go_around_a_donor_that_turns_every_token_away() {
    let mut cluster = Cluster::start(master_config(), &[]).await;
    let _emptiest = lend_shut(&cluster.address, 64 * PAGE).await;
    cluster.add_donor(4).await;

    store(&cluster.client, 0..4, 1).await;
    assert_eq!(cluster.donors[0].usage().copies, 4);
}
