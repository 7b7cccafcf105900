//! The redis back end: plain string keys with an expiry, changed by scripts that run atomically.

mod coordination;
pub(crate) mod replicas;
#[cfg(feature = "tls")]
mod tls;

use std::{fmt, sync::Once, time::Duration};

use ::redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisResult, ServerErrorKind, aio::MultiplexedConnection, cmd,
};
use async_trait::async_trait;
use tokio::sync::Mutex;

use self::replicas::Replicas;
use super::{
    Condition, Lease, MetadataStore, Version,
    remote::{Remote, root_cause},
    servers::RedisServer,
    tls::is_rejection,
};
use crate::{Error, Result};

/// Redis keeps no revisions, so a version is the 52 bits of the value's digest that a Lua number
/// can hold. It also tells an older value that came back with a snapshot or a replica.
macro_rules! version_of {
    ($value:literal) => {
        concat!("tonumber(redis.sha1hex(", $value, "):sub(1, 13), 16)")
    };
}

/// Returns nil unless the arguments from [`conditional`] hold. Lua sees a missing key as `false`.
macro_rules! check_condition {
    () => {
        "if redis.call('GET', KEYS[2]) ~= (ARGV[1] == '1' and ARGV[2]) then return false end\n"
    };
}

const PUT: &str = concat!(
    check_condition!(),
    "redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])\n",
    "return ",
    version_of!("ARGV[3]"),
);

const DELETE: &str = concat!(check_condition!(), "redis.call('DEL', KEYS[1]) return 1");

const KEEP_ALIVE: &str = concat!(
    "local value = redis.call('GET', KEYS[1])\n",
    "if not value or tonumber(ARGV[1]) ~= ",
    version_of!("value"),
    " then return 0 end\n",
    "return redis.call('PEXPIRE', KEYS[1], ARGV[2])",
);

pub(crate) struct RedisStore {
    remote: Remote,
    server: RedisServer,
    /// The crate's `ConnectionManager` would keep a connection that has gone silent, and fail the
    /// first request after a restart.
    connection: Mutex<Option<MultiplexedConnection>>,
    replicas: parking_lot::Mutex<Replicas>,
    unverified_replica_warning: Once,
}

impl RedisStore {
    pub(crate) fn new(server: &RedisServer, name: String, timeout: Duration) -> Self {
        Self {
            remote: Remote { name, timeout },
            server: server.clone(),
            connection: Mutex::new(None),
            replicas: Default::default(),
            unverified_replica_warning: Once::new(),
        }
    }

    async fn request<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let attempts = async {
            let mut result = self.send(command).await;
            // A restart of redis shows only once the old connection is used.
            if matches!(&result, Err(error) if error.is_connection_dropped()) {
                *self.connection.lock().await = None;
                result = self.send(command).await;
            }
            result.map_err(|error| explain(&self.remote, &error))
        };
        let result = self.remote.within_timeout(attempts).await;
        // Whoever holds the lock is making a new connection already.
        if result.is_err()
            && let Ok(mut connection) = self.connection.try_lock()
        {
            *connection = None;
        }
        result
    }

    async fn send<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.connect().await?).await
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        Ok(slot.insert(dial(&self.server).await?).clone())
    }
}

#[async_trait]
impl MetadataStore for RedisStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.request(cmd("GET").arg(key)).await
    }

    async fn put(
        &self,
        key: &str,
        value: &[u8],
        lease: Lease,
        when: Condition<'_>,
    ) -> Result<Option<Version>> {
        let mut script = conditional(PUT, key, when);
        script.arg(value).arg(milliseconds(lease));
        Ok(self.request::<Option<u64>>(&script).await?.map(Version))
    }

    async fn delete(&self, key: &str, when: Condition<'_>) -> Result<bool> {
        self.request(&conditional(DELETE, key, when)).await
    }

    async fn keep_alive(&self, key: &str, version: Version, lease: Lease) -> Result<bool> {
        let mut script = cmd("EVAL");
        script.arg(KEEP_ALIVE).arg(1).arg(key);
        script.arg(version.0).arg(milliseconds(lease));
        self.request(&script).await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.remote).finish()
    }
}

async fn dial(server: &RedisServer) -> RedisResult<MultiplexedConnection> {
    let mut login = RedisConnectionInfo::default().set_db(server.database.into());
    if let Some(user) = &server.user {
        // Without a password no AUTH is sent, and the default user would act in this one's place.
        login = login.set_username(user).set_password("");
    }
    if let Some(password) = &server.password {
        login = login.set_password(password);
    }
    let (host, port) = (server.host.trim_matches(['[', ']']), server.port);
    let info = (host, port)
        .into_connection_info()?
        .set_redis_settings(login);
    let client = match &server.tls {
        #[cfg(feature = "tls")]
        Some(files) => tls::client(info, host, port, files).await?,
        // Parsing has refused TLS if it is not compiled in.
        _ => Client::open(info)?,
    };
    let untimed = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let connection = client.get_multiplexed_async_connection_with_config(&untimed);
    connection.await
}

fn conditional(source: &str, key: &str, when: Condition<'_>) -> Cmd {
    let mut script = cmd("EVAL");
    script.arg(source).arg(2).arg(key).arg(when.key);
    script.arg(when.value.is_some());
    script.arg(when.value.unwrap_or_default());
    script
}

fn milliseconds(lease: Lease) -> String {
    lease.ttl.as_millis().max(1).to_string()
}

fn explain(remote: &Remote, error: &RedisError) -> Error {
    use ServerErrorKind::{BusyLoading, MasterDown, NoPerm, ReadOnly};

    let denied = |reason: String| Error::AccessDenied {
        store: remote.name.clone(),
        reason,
    };
    // The error of a failed SELECT keeps only the server's words, not its code.
    let code = match error.detail() {
        Some("Authentication required.") => Some("NOAUTH"),
        _ => error.code(),
    };
    match (error.kind(), code) {
        // The server's own words are left out, as they can quote the arguments of AUTH.
        (ErrorKind::AuthenticationFailed, _) => denied("wrong user name or password".into()),
        (_, Some("NOAUTH")) => denied("it needs a password, as in redis://:PASSWORD@HOST".into()),
        (ErrorKind::Server(NoPerm), _) => denied(format!(
            "{error}; the user needs EVAL, GET, SET, DEL, PEXPIRE and SELECT on mooncake/*, \
             and a master INFO too"
        )),
        (ErrorKind::InvalidClientConfig, _) => {
            remote.tls_failed(error.detail().unwrap_or_default())
        }
        (ErrorKind::Io, _) if is_rejection(&root_cause(error)) => {
            remote.tls_failed(root_cause(error))
        }
        (ErrorKind::Io | ErrorKind::Server(BusyLoading | MasterDown | ReadOnly), _)
        | (_, Some("BUSY" | "NOREPLICAS")) => remote.unavailable(root_cause(error)),
        _ => remote.refused(error.to_string()),
    }
}
