//! A store whose election, names and quotas are kept behind TLS.

use store_client::{AttachInfo, Client};
use te_testkit::{Authority, Etcd, Redis, TIMEOUT, eventually_async};
use transfer_engine::{Engine, EngineConfig};

use crate::{
    failure,
    kvferry::{report, serve},
};

#[tokio::test(flavor = "multi_thread")]
async fn every_command_follows_an_address_with_tls() {
    let authority = Authority::create();
    let (redis, etcd) = (Redis::with_tls(&authority), Etcd::with_tls(&authority));
    let [redis_url, etcd_url] = [redis.url(), etcd.url()].map(|it| it + "?" + &authority.query());
    let policy = b"version: 1\ntenants:\n- name: default\n  quota: 1GB\n";
    let key = "mooncake-store/blue/tenant_quota_policy";
    let register = metadata::Register::open(etcd_url.parse().unwrap(), key).unwrap();
    assert_eq!(register.replace(None, policy).await, Ok(true));

    let _master = serve(&format!(
        "master --port=0 --metrics_port=0 --election={redis_url} --cluster_id=blue \
         --enable_multi_tenants --tenant_quota_connector_type=etcd \
         --tenant_quota_connector_uri={}",
        etcd_url.trim_start_matches("etcd://")
    ));
    let servers = format!("--master={redis_url} --metadata_server={etcd_url}");
    let (_node, address) = serve(&format!(
        "MC_STORE_CLUSTER_ID=blue node {servers} --capacity=8MiB"
    ));
    let (found, _) = report(&format!(
        "MC_STORE_CLUSTER_ID=blue doctor {servers} --protocol=tcp"
    ));
    assert_eq!(found["metadata"]["answers"], true);
    assert_eq!(found["master"]["donors"], 1);

    // A process that knows only the node reaches the election as the node does.
    let engine = Engine::start(EngineConfig::default()).await.unwrap();
    let node = engine.open_at(&address.parse().unwrap()).await.unwrap();
    eventually_async(TIMEOUT, async || {
        AttachInfo::fetch(&node).await.unwrap().is_some()
    })
    .await;
    let master = AttachInfo::fetch(&node).await.unwrap().unwrap().master;
    assert_eq!(master, format!("{redis_url}&cluster=blue"));
    let client = Client::connect(engine, &master, Default::default()).await;
    assert_eq!(client.unwrap().usage().await.unwrap().donors, 1);

    for line in [
        format!("node --master={}", redis.url()),
        format!(
            "node --master={redis_url}&cluster=blue --metadata_server={}",
            etcd.url()
        ),
        format!("master --port=0 --metrics_port=0 --election={}", etcd.url()),
    ] {
        let log = failure(&line, 1);
        assert!(
            log.contains("UnknownIssuer") && !log.contains("waiting up to"),
            "{log}"
        );
    }
    let log = failure(
        &format!("MC_ETCD_CA_FILE=/ca.pem master --port=0 --election={etcd_url}"),
        1,
    );
    assert!(log.contains("MC_ETCD_CA_FILE cannot be honoured"), "{log}");
}
