//! Fewer nodes come back than a folder has subfolders.

use store_donor::{Config, Donor};
use transfer_engine::LinkToken;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_subfolder_with_no_node_is_adopted_until_one_comes_and_an_empty_one_is_deleted() {
    let store = Store::start().await;
    let subfolder = |nth| store.folder.path().join(format!("disk/kvferry-{nth}"));
    let mut nodes = [store.start_node(), store.start_node()];
    store.put(0..60, 1).await;
    let mut empty = store.start_node();
    empty.kill();
    // A get leaves a copy on disk of all that it pushes out of memory.
    for _ in 0..2 {
        assert_eq!(store.hits(0..60, 1).await, 60);
    }
    nodes
        .iter_mut()
        .for_each(|it| assert!(it.terminate().success()));

    let mut first = store.start_node();
    assert!(store.hits(0..60, 1).await < 55);
    store.put(0..10, 2).await;
    first.wait_for_line("adopted a disk");
    eventually_async(TIMEOUT, async || store.hits(10..60, 1).await == 50).await;
    eventually(TIMEOUT, || !subfolder(2).exists());
    assert_eq!(store.hits(0..10, 2).await, 10);

    store.remove(10..20).await;
    store.put(60..100, 1).await;
    let _second = store.start_node();
    assert_eq!(store.client.usage().await.unwrap().donors, 2);
    assert_eq!(store.hits(10..100, 1).await, 80);
    store.put(0..100, 3).await;
    assert_eq!(
        fs::read_dir(store.folder.path().join("disk"))
            .unwrap()
            .count(),
        2
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_donor_whose_ward_has_fenced_the_whole_epoch_keeps_its_objects_and_takes_puts_again() {
    let store = Store::start().await;
    let engine = Engine::start(EngineConfig::default()).await.unwrap();
    let master = store.ports[0].address().to_string();
    let donor = Donor::start(engine.clone(), &master, Config::new(1 << 20));
    let donor = donor.await.unwrap();
    store.put(0..10, 1).await;

    let (epoch, serial) = (engine.fenced_below().unwrap().epoch + 1, 0);
    let floor = LinkToken { epoch, serial };
    engine.fence_below(floor).await.unwrap();
    let has_moved_on = async || engine.fenced_below() > Some(floor) && donor.is_joined();
    eventually_async(TIMEOUT, has_moved_on).await;
    store.put(10..20, 1).await;
    assert_eq!(store.hits(0..20, 1).await, 20);
}
