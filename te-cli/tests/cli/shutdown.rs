use te_testkit::Redis;

use crate::kvferry::serve;

#[test]
fn sigterm_ends_a_node_and_a_master_well_and_removes_their_records() {
    let redis = Redis::start();
    let url = redis.url();
    let (mut master, _) = serve(&format!(
        "master --port=0 --metrics_port=0 --election={url} --leader_lease=1s"
    ));
    let (mut node, _) = serve(&format!(
        "node --master={url} --metadata_server={url} --local_server_name=127.0.0.2 --capacity=1MiB"
    ));
    let node_records = || redis.cli(&["KEYS", "*127.0.0.2"]).matches("127.").count();
    let has_leader = || redis.cli(&["KEYS", "*"]).contains("/leader");
    assert!(node_records() == 2 && has_leader());

    assert!(node.terminate().success());
    assert_eq!(node_records(), 0);
    assert!(master.terminate().success());
    assert!(!has_leader());
}
