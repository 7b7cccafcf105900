use store_protocol::limits::MAX_TENANTS;
use store_protocol::{ClientInfo, Reason, Sweep, TenantReport};

use super::servers::Cluster;
use super::*;
use crate::Quotas;

fn quotas(pages: &[(&str, u64)]) -> Quotas {
    pages
        .iter()
        .map(|&(name, pages)| (name.parse().unwrap(), pages * PAGE))
        .collect()
}

fn with_quotas(pages: &[(&str, u64)]) -> Cluster {
    let quotas = Some(quotas(pages));
    Cluster::new(
        Config {
            quotas,
            ..Config::default()
        },
        &[32, 32],
    )
}

fn account(cluster: &Cluster, name: &str) -> TenantReport {
    cluster
        .report()
        .tenants
        .into_iter()
        .find(|it| it.name == name)
        .unwrap()
}

fn caller(tenant: &str) -> ClientInfo {
    ClientInfo {
        tenant: tenant.into(),
        ..ClientInfo::default()
    }
}

#[test]
fn a_tenant_at_its_quota_evicts_its_own_oldest() {
    let mut cluster = with_quotas(&[("default", 16), ("blue", 40)]);
    let [default, blue] = ["", "blue"].map(|it| cluster.client(it, "server:1"));
    cluster.fill(blue, "key", 40);
    let keys = cluster.fill(default, "key", 100);
    assert_eq!(cluster.count(&keys[84..]), 16);
    let [default, blue] = ["default", "blue"].map(|it| account(&cluster, it));
    assert_eq!((default.keys, default.quota_evicted_bytes), (16, 84 * PAGE));
    assert_eq!((blue.keys, blue.charged_bytes), (40, 40 * PAGE));
}

#[test]
fn a_put_that_cannot_fit_its_quota_is_refused_and_evicts_nothing() {
    let mut cluster = with_quotas(&[("default", 4)]);
    let [client, stranger] = ["", "stranger"].map(|it| cluster.client(it, "server:1"));
    let keys = cluster.fill(client, "key", 4);
    cluster.ask(client, Call::Exists, &keys[..2]);
    for (session, pages) in [(stranger, 1), (client, 5), (client, 3)] {
        assert_eq!(
            cluster.put_as(session, put_of(&["more"], pages * PAGE)),
            [Status::OverQuota]
        );
    }
    assert_eq!(cluster.put_as(client, upsert_of(&["key0"])), [Status::Done]);
    assert_eq!(
        (
            cluster.count(&keys),
            account(&cluster, "default").refused_keys
        ),
        (4, 2)
    );
    assert_eq!(
        cluster.put(client, &numbered("batch", 9)),
        [Status::Done; 9]
    );
}

#[test]
fn quotas_shrink_to_fit_the_memory_and_a_lowered_one_is_enforced() {
    let mut cluster = with_quotas(&[("red", 96), ("blue", 32)]);
    let red = cluster.client("red", "server:1");
    cluster.fill(red, "key", 100);
    let effective = ["red", "blue"].map(|it| account(&cluster, it).effective_quota_bytes / PAGE);
    assert_eq!((effective, account(&cluster, "red").keys), ([48, 16], 48));

    cluster.event(Event::Quotas(quotas(&[("red", 10)])));
    cluster.wait(cluster.core.tick());
    assert_eq!(account(&cluster, "red").keys, 10);
}

#[test]
fn a_sweep_costs_a_donor_that_is_late_only_that_tenants_keys() {
    let mut rig = Rig::new(no_lease(), 4);
    rig.store(&["key"]);
    rig.core.open(CLIENT, &caller("red")).unwrap();
    rig.store(&["key"]);
    assert!(
        rig.manifests[&DONOR]
            .values()
            .any(|it| it.key.is_empty() && it.name() == ("red", b"key"))
    );

    rig.restart();
    rig.wait(rig.core.config.recovery_wait);
    rig.core.open(OTHER_CLIENT, &caller("red")).unwrap();
    rig.send(
        OTHER_CLIENT,
        Call::Sweep(Sweep {
            remove: true,
            ..Sweep::default()
        }),
    );
    rig.rejoin(DONOR, 4);
    assert_eq!(
        (rig.probe(&["key"]), rig.core.usage().objects),
        (vec![true], 1)
    );
}

#[test]
fn past_the_limit_a_new_tenant_takes_the_place_of_one_that_has_nothing() {
    let mut rig = Rig::new(no_lease(), 4);
    let session = |nth: usize| SessionId(1000 + nth as u64);
    rig.core.open(CLIENT, &caller("keeps")).unwrap();
    rig.store(&["key"]);
    rig.event(Event::Closed(CLIENT));
    for nth in 2..MAX_TENANTS {
        rig.core
            .open(session(nth), &caller(&nth.to_string()))
            .unwrap();
    }
    let refusal = |rig: &mut Rig, name| {
        rig.core
            .open(CLIENT, &caller(name))
            .err()
            .map(|it| it.reason())
    };
    assert_eq!(refusal(&mut rig, "_own"), Some(Reason::Malformed));
    assert_eq!(refusal(&mut rig, "new"), Some(Reason::OverLimit));
    rig.event(Event::Closed(session(7)));
    assert_eq!(refusal(&mut rig, "new"), None);
    assert_eq!(
        (rig.probe(&["key"]), rig.core.usage().objects),
        (vec![false], 1)
    );
}

#[test]
fn a_tenant_whose_share_has_shrunk_evicts_only_what_it_stores() {
    let mut cluster = with_quotas(&[("default", 64)]);
    let client = cluster.client("", "server:1");
    cluster.fill(client, "old", 64);
    cluster.event(Event::Quotas(quotas(&[("default", 64), ("blue", 64)])));
    assert_eq!(cluster.put(client, &numbered("new", 8)), [Status::Done; 8]);
    assert_eq!(cluster.core.usage().evictions, 8);
}

#[test]
fn upserts_at_a_quota_need_room_only_for_what_they_add() {
    let mut cluster = with_quotas(&[("default", 16)]);
    let client = cluster.client("", "server:1");
    let keys = cluster.fill(client, "key", 16);
    let upsert = put_on(&keys[8..], |params| params.replace = true);
    assert_eq!(cluster.put_as(client, upsert), [Status::Done; 8]);
    assert_eq!(cluster.count(&keys), 16);

    cluster.ask(client, Call::Exists, &keys[1..]);
    let longer = PutStart {
        lens: vec![2 * PAGE],
        ..upsert_of(&["key0"])
    };
    assert_eq!(cluster.put_as(client, longer), [Status::OverQuota]);
    assert_eq!(cluster.count(&keys), 16);
}

#[test]
fn a_put_within_a_quota_waits_for_the_first_donor() {
    let quotas = Some(quotas(&[("default", 4)]));
    let mut rig = Rig::without_donors(Config {
        quotas,
        ..no_lease()
    });
    let put = rig.start_put(CLIENT, &["key"], PAGE);
    rig.join(offer(DONOR, 4 * PAGE));
    assert_eq!(statuses_of(&rig.located(put)), [Status::Done]);
}

#[test]
fn a_shared_prefix_is_not_copied_at_the_cost_of_a_quota() {
    let mut cluster = with_quotas(&[("default", 32)]);
    let client = cluster.client("", "server:1");
    let prefix = cluster.fill(client, "prefix", 20);
    for key in numbered("key", 12) {
        cluster.get(client, &prefix);
        assert_eq!(cluster.put(client, &[key]), [Status::Done]);
        cluster.wait(cluster.core.tick());
    }
    assert_eq!(account(&cluster, "default").keys, 32);
}
