use store_protocol::{Leave, WithdrawDisk};

use super::disks::{take_loads, with_disk};
use super::repair::tell_fetched;
use super::*;
use crate::KvEvents;
use crate::core::{Cursor, Medium};

pub(super) fn with_events(queue_capacity: usize, config: Config) -> Config {
    let events = KvEvents {
        queue_capacity,
        ..KvEvents::new("", "")
    };
    Config {
        kv_events: Some(events),
        ..config
    }
}

/// Follows the changes in both ways that routers do.
#[derive(Default)]
pub(super) struct Router {
    cursor: Cursor,
    keys: BTreeSet<Vec<u8>>,
    /// With whether the medium is a disk.
    by_medium: BTreeSet<(Vec<u8>, bool)>,
    heard: Vec<String>,
}

impl Router {
    /// Takes one page, and says whether there are more.
    pub(super) fn read(&mut self, core: &Core, limit: usize) -> bool {
        let page = core.read_changes(&mut self.cursor, limit);
        assert!(page.changes.len() <= limit);
        if page.starts_over {
            self.keys.clear();
            self.by_medium.clear();
        }
        for change in page.changes {
            let key = change.subject.key.to_vec();
            let sign = if change.is_stored { '+' } else { '-' };
            (self.heard).push(format!("{sign}{} {:?}", key.escape_ascii(), change.medium));
            let entry = (key.clone(), change.medium == Medium::Disk);
            match change.is_stored {
                true => _ = (self.keys.insert(key), self.by_medium.insert(entry)),
                false => _ = (self.keys.remove(&key), self.by_medium.remove(&entry)),
            }
        }
        page.has_more
    }

    /// Reads to the end, checks its picture, and returns what it has heard since the last time.
    #[track_caller]
    pub(super) fn catch_up(&mut self, core: &Core) -> Vec<String> {
        while self.read(core, 100) {}
        let (mut keys, mut next) = (BTreeSet::new(), Some(0));
        while let Some(listed) = next.map(|from| core.list_of(&Default::default(), from)) {
            keys.extend(listed.keys.iter().map(Vec::from));
            next = listed.next;
        }
        assert_eq!(self.keys, keys);
        let by_medium = self.by_medium.iter().map(|(key, _)| key.clone());
        assert_eq!(BTreeSet::from_iter(by_medium), keys);
        std::mem::take(&mut self.heard)
    }
}

fn followed(donor: Join) -> (Rig, Router) {
    let mut rig = Rig::without_donors(with_events(1 << 16, no_lease()));
    rig.join(donor);
    let mut router = Router::default();
    router.catch_up(&rig.core);
    (rig, router)
}

#[test]
fn a_key_is_stored_when_its_put_ends_and_not_removed_by_an_upsert() {
    let (mut rig, mut router) = followed(offer(DONOR, 3 * PAGE));
    let put = rig.start_put(CLIENT, &["a"], PAGE);
    let revoked = rig.start_put(CLIENT, &["b"], PAGE);
    rig.tell(Call::Release, revoked);
    assert!(router.catch_up(&rig.core).is_empty());
    rig.end_put(put, Vec::new());
    rig.store_as(upsert_of(&["a"]));
    assert_eq!(router.catch_up(&rig.core), ["+a Memory", "+a Memory"]);
    rig.remove(&["a"], true);
    assert_eq!(router.catch_up(&rig.core), ["-a Memory"]);
}

#[test]
fn a_spill_and_a_load_remove_nothing() {
    let (mut rig, mut router) = followed(with_disk(1, 8));
    rig.store(&["a"]);
    rig.store(&["b"]);
    let heard = router.catch_up(&rig.core);
    assert_eq!(heard, ["+a Memory", "+a Disk", "+b Memory"]);
    rig.lookup(&["a"]);
    let loads = take_loads(&mut rig);
    tell_fetched(&mut rig, DONOR, loads, Vec::new());
    assert_eq!(router.catch_up(&rig.core), ["+b Disk", "+a Memory"]);
    rig.remove(&["a"], true);
    assert_eq!(router.catch_up(&rig.core), ["-a Memory", "-a Disk"]);
}

#[test]
fn a_key_is_removed_with_its_last_readable_copy_and_stored_when_that_returns() {
    let (mut rig, mut router) = followed(offer(DONOR, PAGE));
    rig.join(offer(OTHER_DONOR, PAGE));
    rig.store_as(twice(&["a"]));
    rig.send(OTHER_DONOR, Call::Leave(Leave::default()));
    assert_eq!(router.catch_up(&rig.core), ["+a Memory"]);
    rig.event(Event::Closed(DONOR));
    assert_eq!(router.catch_up(&rig.core), ["-a Memory"]);
    rig.rejoin(DONOR, 1);
    assert_eq!(router.catch_up(&rig.core), ["+a Memory"]);
}

#[test]
fn a_withdrawn_disk_hides_its_keys_until_its_donor_hands_them_over() {
    let (mut rig, mut router) = followed(with_disk(1, 8));
    rig.store(&["a"]);
    rig.store(&["b"]);
    router.catch_up(&rig.core);
    rig.send(DONOR, Call::WithdrawDisk(WithdrawDisk {}));
    assert_eq!(router.catch_up(&rig.core), ["-a Memory", "-a Disk"]);
    let leave = Leave {
        hand_over_micros: 1_000_000,
        lingers: true,
    };
    rig.send(DONOR, Call::Leave(leave));
    assert!(router.catch_up(&rig.core).contains(&"+a Disk".into()));
}

#[test]
fn an_index_of_many_steps_is_listed_and_reviewed_to_its_end() {
    let (mut rig, mut router) = followed(offer(DONOR, 5000 * PAGE));
    rig.store(&numbered("k", 5000));
    assert_eq!(router.catch_up(&rig.core).len(), 5000);
    assert_eq!(Router::default().catch_up(&rig.core).len(), 5000);
    rig.event(Event::Closed(DONOR));
    assert_eq!(router.catch_up(&rig.core).len(), 5000);
}

#[test]
fn a_key_that_moves_behind_a_listing_is_told_all_the_same() {
    let (mut rig, _) = followed(offer(DONOR, 4 * PAGE));
    rig.store(&["a", "b", "c"]);
    let mut late = Router::default();
    assert!(late.read(&rig.core, 2) && late.read(&rig.core, 2));
    rig.remove(&["a"], true);
    rig.store_as(upsert_of(&["c"]));
    let heard = late.catch_up(&rig.core);
    assert_eq!(heard, ["+a Memory", "+b Memory", "-a Memory", "+c Memory"]);
}
