//! Stores that may drop nothing.

use super::servers::Cluster;
use super::*;

fn keeping(evict_from_disk: bool) -> Config {
    Config {
        evict_from_memory: false,
        evict_from_disk,
        ..Config::default()
    }
}

#[test]
fn a_full_store_refuses_puts_and_still_takes_upserts() {
    let mut cluster = Cluster::new(keeping(false), &[32]);
    let client = cluster.client("", "server:1");
    let keys = cluster.fill(client, "key", 32);
    assert_eq!(
        cluster.put(client, &numbered("extra", 2)),
        [Status::NoSpace; 2]
    );
    assert_eq!(cluster.put_as(client, upsert_of(&["key7"])), [Status::Done]);
    assert_eq!(cluster.get(client, &keys), 32);
}

#[test]
fn a_donor_with_no_disk_sends_its_oldest_to_anothers() {
    let mut cluster = Cluster::new(keeping(true), &[32]);
    cluster.join(1, "disk:1", 32, 1024);
    let client = cluster.client("", "server:1");
    let keys = cluster.fill(client, "key", 160);
    assert_eq!(
        cluster.segments_of(&keys[..32]),
        ["disk:1".to_owned()].into()
    );
    assert_eq!(cluster.segments_of(&keys[128..]).len(), 2);
    assert_eq!(cluster.get(client, &keys), 160);
}

#[test]
fn all_that_a_full_disk_and_a_full_memory_took_can_be_read() {
    let mut cluster = Cluster::new(keeping(false), &[]);
    cluster.join(0, "disk:1", 8, 16);
    let (client, keys) = (cluster.client("", "server:1"), numbered("key", 30));
    let stored = keys
        .chunks(1)
        .filter(|it| cluster.put(client, it) == [Status::Done])
        .count();
    assert_eq!(stored, 23);
    for _ in 0..2 {
        assert_eq!(cluster.get(client, &keys), 23);
        assert_eq!(cluster.put(client, &keys[29..]), [Status::NoSpace]);
    }
}

#[test]
fn an_upsert_that_is_refused_keeps_the_old_value() {
    let mut cluster = Cluster::new(keeping(false), &[]);
    cluster.join(0, "disk:1", 8, 16);
    let client = cluster.client("", "server:1");
    let keys = cluster.fill(client, "key", 23);
    let longer = PutStart {
        lens: vec![2 * PAGE],
        ..upsert_of(&["key22"])
    };
    assert_eq!(cluster.put_as(client, longer), [Status::NoSpace]);
    assert_eq!(
        cluster.put_as(client, upsert_of(&["key22"])),
        [Status::Done]
    );
    assert_eq!(cluster.get(client, &keys), 23);
}
