//! The private parsers, for the targets in `testing/fuzz`.

use std::time::Instant;

use redis::InfoDict;

use crate::{
    election::log::Head,
    store::{Incarnation, redis::replicas::Replicas},
};

/// Reads `value` as each key beside the leaders' log, which must be the same once it is saved.
pub fn read_election_keys(value: &[u8]) {
    let saved = Incarnation::decode(value).encode();
    assert_eq!(Incarnation::decode(&saved).encode(), saved);
    if let Some(head) = Head::parse(Some(value)) {
        assert_eq!(
            Head::parse(Some(&serde_json::to_vec(&head).unwrap())),
            Some(head)
        );
    }
}

/// Checks that every replica in a primary's `INFO` is suspected once it has left.
pub fn read_replicas(info: &str) {
    let (mut replicas, now) = (Replicas::default(), Instant::now());
    replicas.update(now, "", &InfoDict::new(info));
    let listed = replicas.in_step() + replicas.suspects().len();
    replicas.update(now, "", &InfoDict::new(""));
    assert_eq!(replicas.suspects().len(), listed);
}
