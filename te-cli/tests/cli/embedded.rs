//! The admin port of a master inside a Rust program.

use std::{fs, net::TcpStream, sync::Arc};

use store_master::{
    Config, Master, Secret,
    admin::{self, AdminServer, Error, PolicyError, QuotaPolicy},
};
use te_testkit::{Port, TIMEOUT, eventually};

use crate::master::ask;

async fn start(
    config: Config,
    port: &Port,
    policy: &QuotaPolicy,
) -> Result<(Arc<Master>, AdminServer), Error> {
    let master = Arc::new(Master::start("127.0.0.1:0", config).await.unwrap());
    let mut config = admin::Config::default();
    (config.port, config.quota_policy) = (Some(port.number()), Some(policy.clone()));
    Ok((master.clone(), AdminServer::start(master, config).await?))
}

#[tokio::test(flavor = "multi_thread")]
async fn it_has_the_masters_secret_follows_the_policy_and_closes() {
    let (port, file) = (Port::reserve(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "version: 2\ntenants: []").unwrap();
    let error = QuotaPolicy::from_file(file.path()).await.unwrap_err();
    assert!(matches!(
        error,
        Error::Policy {
            cause: PolicyError::Invalid { line: Some(1), .. },
            ..
        }
    ));

    fs::write(&file, "version: 1\ntenants: []").unwrap();
    let policy = QuotaPolicy::from_file(file.path()).await.unwrap();
    let mut config = Config::default();
    config.state_dir = None;
    config.secret = Some(Secret::new("correct horse battery staple").unwrap());
    let error = start(config.clone(), &port, &policy).await.unwrap_err();
    assert!(matches!(error, Error::MasterWithoutQuotas), "{error}");

    config.quotas = Some(policy.quotas().clone());
    let (master, admin) = start(config, &port, &policy).await.unwrap();
    assert_eq!(admin.address(), port.address());
    assert_eq!(ask(&port, "GET /metrics").0, 200);
    assert_eq!(ask(&port, "GET /get_all_keys").0, 401);
    fs::write(&file, "version: 1\ntenants: [{name: a, quota: 1}]").unwrap();
    eventually(TIMEOUT, || master.quotas().unwrap().len() == 1);

    admin.shutdown().await;
    assert!(TcpStream::connect(port.address()).is_err());
}
