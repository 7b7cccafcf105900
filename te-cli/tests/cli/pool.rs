//! A master and its nodes in processes of their own, and clients whose values can be checked.

use std::ops::Range;

use store_client::{Client, Config, Error, PutOptions};
use te_testkit::{Port, Process, TIMEOUT, assert_pattern, eventually, pattern};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, PeerAddress};

use crate::{kvferry::serve, master::ask};

pub(crate) const MIB: usize = 1 << 20;

pub(crate) struct Master {
    pub(crate) process: Process,
    pub(crate) address: String,
    pub(crate) admin: Port,
}

impl Master {
    pub(crate) fn start(flags: &str) -> Self {
        let admin = Port::reserve();
        let (process, address) = serve(&format!(
            "master --rpc_port=0 --metrics_port={} {flags}",
            admin.number()
        ));
        Self {
            process,
            address,
            admin,
        }
    }

    pub(crate) fn start_leader(flags: &str) -> Self {
        let master = Self::start(flags);
        master.wait_for_role("leader");
        master
    }

    #[track_caller]
    pub(crate) fn wait_for_role(&self, role: &str) {
        eventually(TIMEOUT, || ask(&self.admin, "GET /role").1 == role);
    }

    /// A node that lends as `flags` say, and the address that it listens on.
    pub(crate) fn node(&self, flags: &str) -> (Process, String) {
        serve(&format!(
            "node --master={} --protocol=tcp {flags}",
            self.address
        ))
    }

    pub(crate) async fn user(&self, tenant: &str) -> User {
        self.user_on("127.0.0.1", tenant).await
    }

    pub(crate) async fn user_on(&self, host: &str, tenant: &str) -> User {
        let (mut engine, mut config) = (EngineConfig::default(), Config::default());
        engine.listen = PeerAddress::new(host, 0);
        config.tenant = tenant.parse().unwrap();
        let engine = Engine::start(engine).await.unwrap();
        User(
            Client::connect(engine, &self.address, config)
                .await
                .unwrap(),
        )
    }
}

/// A client whose keys are numbers, and whose values are 1 MiB of their key's pattern.
pub(crate) struct User(pub(crate) Client);

impl User {
    /// Upserts each key in a call of its own. Returns those that were not refused for want of room.
    pub(crate) async fn put(&self, keys: Range<u64>) -> Vec<u64> {
        let (mut stored, options) = (Vec::new(), PutOptions::default().replace(true));
        for key in keys {
            let mut value = self.buffer().await;
            pattern(key, 0, value.bytes_mut().unwrap());
            let mut puts = self
                .0
                .batch_put(&[key.to_string()], [value], &options)
                .await;
            match puts.remove(0).result {
                Ok(_) => stored.push(key),
                Err(Error::NoSpace | Error::OverQuota) => {}
                Err(error) => panic!("the put of {key}: {error}"),
            }
        }
        stored
    }

    /// Those of `keys` that have their value. Every other must be a miss.
    pub(crate) async fn hits(&self, keys: Range<u64>) -> Vec<u64> {
        let mut hits = Vec::new();
        for key in keys {
            let get = self.0.get(key.to_string(), self.buffer().await).await;
            match get.result {
                Ok(_) => assert_pattern(key, 0, get.buffers[0].bytes().unwrap()),
                Err(Error::NotFound) => continue,
                Err(error) => panic!("the get of {key}: {error}"),
            }
            hits.push(key);
        }
        hits
    }

    async fn buffer(&self) -> Buffer {
        self.0.engine().allocate(MIB, Access::Local).await.unwrap()
    }
}
