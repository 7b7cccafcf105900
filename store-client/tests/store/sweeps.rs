//! Walks over the whole index.

use std::collections::BTreeSet;

use store_client::{Error, RemoveOptions};

use crate::cluster::*;

#[tokio::test(flavor = "multi_thread")]
async fn bulk_removals_cover_an_index_of_many_steps_and_spare_leases_unless_forced() {
    let cluster = Cluster::start(leasing_config(), &[2500]).await;
    let (client, master) = (&cluster.client, &cluster.master);
    let (plain, force) = (
        RemoveOptions::default(),
        RemoveOptions::default().force(true),
    );
    store(client, 0..2500, 1).await;
    let listed: BTreeSet<_> = master.keys(usize::MAX).into_iter().collect();
    assert_eq!(listed, keys(0..2500).into_iter().map(Vec::from).collect());
    assert_eq!(master.keys(1500).len(), 1500);

    client.batch_exists(&keys([7, 2001, 2002])).await;
    assert_eq!(client.remove_matching("7$", &plain).await.unwrap(), 249);
    assert_eq!(client.remove_matching("y-7$", &force).await.unwrap(), 1);
    assert_eq!(client.remove_all(&plain).await.unwrap(), 2248);
    assert_eq!(master.remove_all(false).await, 0);
    assert_eq!(master.remove_all(true).await, 2);
    assert_eq!(cluster.donors[0].usage().copies, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_or_huge_pattern_removes_nothing() {
    let cluster = Cluster::start(master_config(), &[1]).await;
    store(&cluster.client, [1], 1).await;
    for pattern in ["key-(", "(k{1000}){1000}|key", &"key|".repeat(1 << 15)] {
        let removal = cluster
            .client
            .remove_matching(pattern, &Default::default())
            .await;
        assert_fails!(removal, Error::InvalidPattern { .. });
    }
    assert_eq!(cluster.master.keys(9).len(), 1);
}
