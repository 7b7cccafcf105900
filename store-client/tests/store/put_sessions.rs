//! Values that are written in ranges.

use store_client::{Client, Error, PutOptions, PutSession, RemoveOptions};
use store_master::Master;
use te_testkit::pattern;

use crate::cluster::*;

async fn begin(client: &Client, key: &str, len: usize) -> Result<PutSession, Error> {
    let (values, options) = ([(key, len)], PutOptions::default());
    client.begin_puts(&values, &options).await.remove(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_not_written_reads_as_zeros_where_another_tenants_bytes_were() {
    let cluster = Cluster::start(master_config(), &[2]).await;
    let (client, other) = (&cluster.client, &cluster.tenant("other").await);
    upsert(other, "k", 1, 2 * PAGE).await;

    let mut session = begin(client, "k", 2 * PAGE).await.unwrap();
    let (mut expected, mut draw) = (vec![0; 2 * PAGE], fastrand::Rng::with_seed(1));
    for seed in 0..20 {
        let (offset, len) = (draw.usize(..2 * PAGE - 200), draw.usize(1..200));
        let ranges = [(value(client, seed, len).await, offset)];
        session.write(&ranges).unwrap();
        pattern(seed, 0, &mut expected[offset..][..len]);
    }
    let past = [
        (value(client, 9, PAGE).await, 0),
        (blank(client, 2).await, 2 * PAGE - 1),
    ];
    assert_fails!(session.write(&past), Error::InvalidRange { .. });
    assert!(!client.exists("k").await.unwrap());

    client.end_puts([session]).await.remove(0).unwrap();
    assert!(!other.exists("k").await.unwrap());
    let got = client.get("k", value(client, 7, 2 * PAGE).await).await;
    assert_eq!(bytes_of(&got.buffers), expected);
    assert_fails!(begin(client, "k", 1).await, Error::Exists);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_session_holds_nothing_in_the_store_and_outlasts_its_master() {
    let mut cluster = Cluster::start(master_config(), &[1]).await;
    let client = &cluster.client.clone();
    let mut session = begin(client, &key(5), PAGE).await.unwrap();
    session.write(&[(value(client, 5, PAGE).await, 0)]).unwrap();
    store(client, [0], 1).await;

    cluster.master.shutdown().await;
    let restarted = Master::start(&cluster.address, master_config());
    cluster.master = restarted.await.unwrap();
    cluster.wait_for_donors(1).await;
    client.end_puts([session]).await.remove(0).unwrap();
    check_pages(client, 5..6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_keep_their_groups_in_whatever_order_they_end() {
    let cluster = Cluster::start(leasing_config(), &[4]).await;
    let (client, names) = (&cluster.client, ["a", "b", "c", "d"]);
    let options = PutOptions::default().groups(["", "x", "y", "x"]);
    let begun = client.begin_puts(&names.map(|it| (it, 1)), &options).await;
    let [a, b, c, d] = <[_; 4]>::try_from(begun).unwrap().map(Result::unwrap);
    let huge = begin(client, "huge", 5 * PAGE).await.unwrap();
    drop(a);

    let results = client.end_puts([d, huge, c, b]).await;
    assert_fails!(results[1], Error::NoSpace);
    assert!(client.exists("d").await.unwrap());
    let removed = client.batch_remove(&names, &RemoveOptions::default()).await;
    assert!(matches!(
        removed[..],
        [
            Err(Error::NotFound),
            Err(Error::Leased),
            Ok(()),
            Err(Error::Leased)
        ]
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_past_their_limit_are_refused_until_one_ends() {
    let cluster = Cluster::start(master_config(), &[4]).await;
    let mut config = client_config();
    config.put_session_bytes = 3 * PAGE;
    let client = &connect(&cluster.address, config).await;

    let open = begin(client, "a", PAGE).await.unwrap();
    for len in [PAGE, usize::MAX] {
        assert_fails!(begin(client, "b", len).await, Error::NoSessionMemory(_));
    }
    drop(open);
    drop(begin(client, "b", PAGE).await.unwrap());
}
