//! The seeds that every build runs, with all safeguards and without some.

use std::ops::Range;

use store_sim::{Coverage, Options, Safeguard, Seen, Violation, run};

const SEEDS: Range<u64> = 0..300;

#[test]
fn the_guarantees_hold_through_every_kind_of_fault() {
    let mut total = Coverage::default();
    for seed in SEEDS {
        total += &run(seed, Options::default()).unwrap_or_else(|failure| panic!("{failure}"));
    }
    for &seen in Seen::ALL {
        assert!(total[seen] > 0, "no seed exercised {seen:?}:\n{total}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in SEEDS.take(10) {
        assert_eq!(run(seed, Options::default()), run(seed, Options::default()));
    }
}

#[track_caller]
fn assert_missed(safeguard: Safeguard, is_expected: fn(&Violation) -> bool) {
    let options = Options {
        without: Some(safeguard),
        ..Options::default()
    };
    let mut failures = SEEDS.filter_map(|seed| run(seed, options).err());
    let failure = failures.find(|it| is_expected(&it.violation));
    let failure = failure.expect("some seed fails");
    assert!(
        failure
            .to_string()
            .contains(&format!("seed {}", failure.seed))
    );
    assert_eq!(run(failure.seed, options), Err(failure));
}

#[test]
fn without_the_fence_a_late_writer_damages_another_value() {
    assert_missed(Safeguard::Fence, |it| {
        matches!(it, Violation::FalseManifest(_))
    });
}

#[test]
fn without_the_readers_check_a_get_returns_other_bytes() {
    assert_missed(Safeguard::ReadersCheck, |it| {
        matches!(it, Violation::WrongBytes(_))
    });
}

#[test]
fn a_disk_that_only_claims_to_sync_brings_a_removed_value_back() {
    assert_missed(Safeguard::Sync, |it| matches!(it, Violation::Stale(_)));
}

#[test]
fn without_the_record_of_missed_writes_a_removed_value_comes_back() {
    assert_missed(Safeguard::MissedWrites, |it| {
        matches!(it, Violation::Stale(_))
    });
}

#[test]
fn without_witnesses_a_master_with_no_state_loses_values() {
    assert_missed(Safeguard::Witnesses, |it| matches!(it, Violation::Lost(_)));
}

#[test]
fn without_its_grace_a_donor_that_was_away_loses_values() {
    assert_missed(Safeguard::Grace, |it| matches!(it, Violation::Lost(_)));
}

#[test]
fn without_its_seal_an_acknowledged_put_dies_with_the_master() {
    assert_missed(Safeguard::Seal, |it| matches!(it, Violation::Lost(_)));
}

#[test]
fn a_donor_that_ignores_the_seals_lists_bytes_that_never_landed() {
    assert_missed(Safeguard::SealCheck, |it| {
        matches!(it, Violation::FalseManifest(_))
    });
}
