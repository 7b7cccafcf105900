//! Eight NICs a side under faults from a seed. `KVFERRY_TEST_SEED` repeats the same faults and
//! requests, though the threads may interleave otherwise.

use std::{env, time::Duration};

use fastrand::Rng;
use te_testkit::{TIMEOUT, assert_pattern};
use transport_core::{Access, Operation, Request};

use super::{MIB, peer, support::assert_holds, survey};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

const NICS: usize = 8;

#[tokio::test(flavor = "multi_thread")]
async fn every_request_ends_once_with_the_right_bytes() {
    let seed = env::var("KVFERRY_TEST_SEED").map_or(fastrand::u64(..), |s| s.parse().unwrap());
    println!("KVFERRY_TEST_SEED={seed}");
    let (mut rng, fabric) = (Rng::with_seed(seed), Fabric::default());
    let config = RdmaConfig {
        timeout: TIMEOUT,
        path_timeout: Duration::from_millis(100),
        slice_bytes: 16 << 10,
        ..RdmaConfig::default()
    };
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, NICS, config.clone()));
    let (offered, link) = (b.buffer(0, 2 * MIB, Access::ReadWrite).await, a.link_to(&b));
    // One path is spared, so that every request must succeed.
    let spared = (rng.usize(..NICS), rng.usize(..NICS));
    let disturb = |rng: &mut Rng| {
        let slow = Condition::Slow(Duration::from_millis(1));
        let conditions = [
            Condition::Up,
            Condition::Up,
            slow,
            Condition::Cut,
            Condition::Silent,
        ];
        for _ in 0..8 {
            let (from, to) = (rng.usize(..NICS), rng.usize(..NICS));
            let condition = rng.choice(conditions).unwrap();
            if (from, to) != spared {
                fabric.set(&format!("a{from}"), &format!("b{to}"), condition);
            }
        }
        let nic = (spared.0 + rng.usize(1..NICS)) % NICS;
        let fault = rng.choice(["failed", "silent", "lossy"]).unwrap();
        a.inject(format!("a{nic}={fault}").parse().unwrap())
            .unwrap();
    };

    const ROUNDS: u64 = 8;
    for round in 1..=ROUNDS {
        for (operation, pattern) in [(Operation::Write, round), (Operation::Read, 0)] {
            let mut rest = a.buffer(pattern, offered.len(), Access::Local).await;
            let (mut offsets, mut requests) = (Vec::new(), Vec::new());
            while !rest.is_empty() {
                let offset = (offered.len() - rest.len()) as u64;
                let piece = rest.split_to(rng.usize(1..MIB / 4).min(rest.len()));
                requests.push(Request::new(operation, piece, offered.addr() + offset));
                offsets.push(offset);
            }
            let batch = link.transfer(requests);
            disturb(&mut rng);
            let outcomes = batch.await;
            assert_eq!(outcomes.len(), offsets.len());
            for (outcome, offset) in outcomes.into_iter().zip(offsets) {
                assert_pattern(
                    round,
                    offset,
                    outcome.into_result().unwrap().bytes().unwrap(),
                );
            }
        }
        assert_eq!(fabric.deliver_lingering_writes(), 0, "a stale write landed");
        assert_holds(&offered, round);
    }
    let confirmed: u64 = a.rails().iter().map(|rail| rail.bytes).sum();
    assert_eq!(confirmed, ROUNDS * 2 * offered.len() as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_faults_the_rails_are_within_five_percent_of_even() {
    let fabric = Fabric::default();
    let config = RdmaConfig {
        timeout: TIMEOUT,
        path_timeout: TIMEOUT,
        slice_bytes: 16,
        window_bytes: 1024,
        ..RdmaConfig::default()
    };
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, NICS, config.clone()));
    let (small, large) = (64, NICS * 80 * 1024);
    let offered = b.buffer(1, large, Access::ReadOnly).await;
    let link = a.link_to(&b);
    let read = async |len| {
        let local = a.buffer(0, len, Access::Local).await;
        let mut outcomes = link
            .transfer(vec![Request::read(local, offered.addr())])
            .await;
        assert_holds(&outcomes.remove(0).into_result().unwrap(), 1);
    };
    read(small).await;
    survey(&a, &*link, NICS * NICS).await;

    // The wire must set the pace, and not which threads this machine happens to run.
    fabric.keep_in_step(&(0..NICS).map(|nic| format!("a{nic}")).collect::<Vec<_>>());
    read(large).await;
    let even = large as u64 / NICS as u64;
    let rails = a.rails();
    let is_even = rails
        .iter()
        .all(|rail| rail.bytes.abs_diff(even) <= even / 20);
    assert!(is_even, "{rails:#?}");
}
