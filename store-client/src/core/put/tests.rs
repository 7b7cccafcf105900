use store_protocol::limits::MAX_BATCH_KEYS;
use store_protocol::{Extent, Object, Placement};

use super::*;

const NOW: Duration = Duration::ZERO;

fn id(serial: u32) -> Id {
    let serial = serial.into();
    Id { epoch: 1, serial }
}

/// The answer to a put of one byte, whose copy on each site has that site's number.
fn reservation(sites: u32) -> Located {
    let place = |site| Placement {
        id: id(site),
        site,
        extents: [Extent { addr: 0, len: 1 }].into(),
    };
    let object = Object {
        len: 1,
        placements: (0..sites).map(place).collect(),
        ..Status::Done.into()
    };
    Located {
        objects: [object].into_iter().collect(),
        sites: vec![Site::default(); sites as usize],
        token: Some(id(99)),
        ..Located::default()
    }
}

fn poll(put: &mut Put) -> Action {
    put.poll_action(NOW, UnhealthyDonors::new)
}

fn answer(put: &mut Put, reply: Reply) {
    let hold = HoldTiming::new(NOW, 1, &Default::default());
    put.handle_reply(NOW, Ok((reply, hold)));
}

/// A put that has started its writes under `located`, and the sites that they go to.
fn writing(located: Located) -> (Put, Vec<u32>) {
    let (keys, timeout) = (["key"].into_iter().collect(), Duration::from_secs(1));
    let mut put = Put::new(NOW, keys, [Ok(1)], &PutOptions::default(), timeout);
    assert!(matches!(poll(&mut put), Action::Call(Call::PutStart(_))));
    answer(&mut put, Reply::Located(located));
    assert!(matches!(poll(&mut put), Action::Transfer));
    let writes = put.poll_transfers(&UnhealthyDonors::new());
    let sites = writes.iter().map(|it| it.placement.site).collect();
    (put, sites)
}

fn done() -> Reply {
    Reply::Statuses([Status::Done].into_iter().collect())
}

fn fenced() -> transport_core::Result<Protocol> {
    Err(transport_core::Error::Fenced { peer: "b".into() })
}

fn replicas_written(mut put: Put) -> u32 {
    assert!(matches!(poll(&mut put), Action::Finish));
    match put.into_results().next() {
        Some(Ok(Stored::Written { replicas, .. })) => replicas,
        other => panic!("{other:?}"),
    }
}

#[test]
fn all_copies_start_before_any_has_ended_and_each_has_its_own_result() {
    let (mut put, sites) = writing(prepared(3));
    assert_eq!(sites, [0, 1, 2]);
    for (site, result) in [
        (2, Ok(Protocol::Tcp)),
        (1, fenced()),
        (0, Ok(Protocol::Tcp)),
    ] {
        assert!(matches!(poll(&mut put), Action::Wait(_)));
        put.handle_transfer(NOW, 0, site, result);
    }
    assert!(matches!(poll(&mut put), Action::Call(Call::PutEnd(end)) if end.failed == [id(1)]));
    answer(&mut put, done());
    assert_eq!(replicas_written(put), 2);
}

fn prepared(sites: u32) -> Located {
    Located {
        seals: (0..sites.into()).map(|it| 100 + it).collect(),
        ..reservation(sites)
    }
}

/// A put of two copies that has been published, and whose second seal came to `result`.
fn published(result: transport_core::Result<Protocol>) -> Put {
    let (mut put, sites) = writing(prepared(2));
    for site in sites {
        put.handle_transfer(NOW, 0, site, Ok(Protocol::Tcp));
    }
    assert!(matches!(poll(&mut put), Action::Call(Call::Publish(_))));
    let seals = put.seals().map(|it| (it.site, it.addr));
    assert_eq!(Vec::from_iter(seals), [(0, 100), (1, 101)]);
    put.handle_seal(Ok(Protocol::Tcp));
    put.handle_seal(result);
    answer(&mut put, done());
    put
}

#[test]
fn a_published_put_is_done_once_every_seal_has_landed() {
    let put = published(Ok(Protocol::Tcp));
    assert!(put.is_sealed());
    assert_eq!(replicas_written(put), 2);
}

#[test]
fn a_put_that_lost_a_seal_is_done_only_once_the_master_vouches_for_it() {
    let mut put = published(fenced());
    assert!(!put.is_sealed());
    assert!(matches!(poll(&mut put), Action::Call(Call::PutStart(_))));
    let located = Located {
        objects: [Status::Exists.into()].into_iter().collect(),
        ..Located::default()
    };
    answer(&mut put, Reply::Located(located));
    assert_eq!(replicas_written(put), 2);
}

#[test]
fn a_key_that_stays_busy_does_not_fail_the_later_parts() {
    let (mut now, timeout) = (Duration::ZERO, Duration::from_secs(1));
    let keys = (0..=MAX_BATCH_KEYS).map(usize::to_le_bytes).collect();
    let lens = (0..=MAX_BATCH_KEYS).map(|_| Ok(1));
    let mut put = Put::new(now, keys, lens, &PutOptions::default(), timeout);
    while let Action::Call(Call::PutStart(start)) = put.poll_action(now, UnhealthyDonors::new) {
        let status = |key: &[u8]| match key == 0_usize.to_le_bytes() {
            true => Status::Again,
            false => Status::Exists,
        };
        let located = Located {
            objects: start.keys.iter().map(|key| status(key).into()).collect(),
            ..Located::default()
        };
        now += timeout;
        put.handle_reply(now, Ok((Reply::Located(located), HoldTiming::default())));
    }
    let failed = put.into_results().enumerate().filter(|it| it.1.is_err());
    assert_eq!(Vec::from_iter(failed.map(|it| it.0)), [0]);
}
