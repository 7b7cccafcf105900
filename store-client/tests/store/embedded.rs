//! A store that a process embeds, its calls on plain bytes, and its sessions by key.

use store_client::embedded::{EmbeddedConfig, EmbeddedStore};
use store_client::{BufferPool, Error, PutOptions, PutSessions, ReadSession, Staging};
use transfer_engine::Protocol;

use crate::cluster::*;

#[tokio::test(flavor = "multi_thread")]
async fn stores_of_one_name_get_two_and_a_closed_one_hands_its_objects_over() {
    let cluster = Cluster::start(master_config(), &[]).await;
    let mut config = EmbeddedConfig::new(&cluster.address, 4 * PAGE);
    (config.name, config.client) = ("127.0.0.1:7".into(), client_config());
    config.engine.protocols = Protocol::Tcp.into();

    let first = EmbeddedStore::open(config.clone()).await.unwrap();
    store(&first.client, [1], 1).await;
    let second = EmbeddedStore::open(config).await.unwrap();
    assert_eq!(first.name.given(), "127.0.0.1:7");
    assert_ne!(second.name.given(), first.name.given());

    first.close().await;
    check_pages(&second.client, 1..2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bytes_pass_in_batches_that_are_longer_than_the_staging_memory() {
    let cluster = Cluster::start(master_config(), &[16]).await;
    let pool = BufferPool::new(2 * PAGE).unwrap();
    let staging = Staging::new(&cluster.client, pool).await.unwrap();
    let values = [1, 100, PAGE, PAGE].map(|len| [vec![len as u8; len], vec![7; len]]);
    let (names, options) = (keys(0..4), PutOptions::default().groups(keys(0..4)));

    let stored = staging.batch_put(&names, &values, &options).await.unwrap();
    assert!(stored.iter().all(Result::is_ok));
    for (got, parts) in staging.batch_get(&names).await.into_iter().zip(&values) {
        assert_eq!(got.unwrap(), parts.concat());
    }

    let (long, options) = ([[vec![0; 2 * PAGE + 1]]], PutOptions::default());
    let refused = staging.batch_put(&["long"], &long, &options).await;
    assert_fails!(refused, Error::TooLongToStage { .. });
    upsert(&cluster.client, "long", 1, 3 * PAGE).await;
    let got = staging.batch_get(&["long", "none"]).await;
    assert_fails!(got[0], Error::TooLongToStage { .. });
    assert_fails!(got[1], Error::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_begin_and_end_a_key_at_a_time() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let (client, options) = (&cluster.client, PutOptions::default());
    let (puts, reads) = (PutSessions::new(client), ReadSession::new(client));

    let begun = puts.begin(&[("a", PAGE), ("b", PAGE)], &options).await;
    assert!(begun.iter().all(Result::is_ok));
    assert_fails!(puts.begin(&[("a", 1)], &options).await[0], Error::InSession);
    puts.write("a", &[(value(client, 1, PAGE).await, 0)])
        .unwrap();
    puts.revoke(&["b"]).remove(0).unwrap();
    let ended = puts.end(&["a", "b"]).await;
    assert!(matches!(ended[..], [Ok(_), Err(Error::NotInSession)]));

    let added = reads.add(&["a", "b"]).await;
    assert!(matches!(added[..], [Ok(PAGE), Err(Error::NotFound)]));
    let read = async || (reads.batch_read(&["a"], [[(blank(client, PAGE).await, 0)]])).await;
    assert_pages(&read().await, [1]);
    reads.remove(&["a"]);
    assert_fails!(read().await[0].result, Error::NotInSession);
}
