//! The etcd back end.
//!
//! A client that balances over all members keeps sending a share of its requests to a frozen one.
//! So each member has its own client, and requests stay with the member that last answered.

use std::{
    fmt,
    sync::atomic::{AtomicI64, AtomicUsize, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, Error as EtcdError, GetOptions, KvClient,
    LeaseGrantOptions, PutOptions, StatusResponse, Txn, TxnOp, WatchOptions,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, ConnectError};

use super::{
    Change, Condition, CoordinationStore, Incarnation, Lease, MAX_VALUE_BYTES, MetadataStore,
    Version,
    remote::{Remote, causes, no_answer, root_cause},
    servers::EtcdCluster,
    tls::{TlsFiles, is_rejection},
};
use crate::Result;

/// How long a member may take before the next is asked: etcd's default election timeout. It
/// doubles with each round, so that a cluster that is merely slow is still heard.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause between rounds, while the members elect a leader.
const ROUND_PAUSE: Duration = Duration::from_millis(100);
/// Room in a reply for the key and the header.
const REPLY_OVERHEAD_BYTES: usize = 64 << 10;
/// How often a watched key is read as well, since the watch of a frozen member stays silent.
const WATCH_CHECK: Duration = Duration::from_secs(1);
/// How much the database may grow between compactions. etcd's default quota is 2 GiB.
const HISTORY_BYTES: i64 = 64 << 20;
/// The bounds of the keys that start with `mooncake/`.
const OWN_KEYS: [&str; 2] = ["mooncake/", "mooncake0"];

type EtcdResult<T> = Result<T, EtcdError>;

pub(crate) struct EtcdStore {
    remote: Remote,
    members: Vec<Member>,
    preferred: AtomicUsize,
    /// The least that the database has held since compaction was last due.
    least_bytes: AtomicI64,
}

impl EtcdStore {
    pub(crate) fn new(cluster: &EtcdCluster, name: String, timeout: Duration) -> Self {
        let members = cluster.members.iter().map(|endpoint| Member {
            endpoint: endpoint.clone(),
            tls: cluster.tls.clone(),
            client: Mutex::new(None),
        });
        Self {
            remote: Remote { name, timeout },
            members: members.collect(),
            preferred: AtomicUsize::new(0),
            least_bytes: AtomicI64::new(0),
        }
    }

    /// Tries `call` on one member after another, so it must be safe to repeat.
    async fn request<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = EtcdResult<T>>,
    {
        let started = Instant::now();
        let time_left = || self.remote.timeout.saturating_sub(started.elapsed());
        let count = self.members.len();
        let mut limit = FIRST_TIMEOUT.min(self.remote.timeout / count as u32);
        let mut failures = vec![None; count];
        loop {
            let first = self.preferred.load(Ordering::Relaxed);
            let (mut all_down, mut rejections) = (true, 0);
            for index in (first..count).chain(0..first) {
                let member = &self.members[index];
                let reason = match member.attempt(&call, limit.min(time_left())).await {
                    Ok(reply) => {
                        self.preferred.store(index, Ordering::Relaxed);
                        return Ok(reply);
                    }
                    Err(Failure::Refused(reason)) => return Err(self.remote.refused(reason)),
                    Err(Failure::Down(reason) | Failure::HungUp(reason)) => reason,
                    Err(Failure::Tls(reason)) => {
                        rejections += 1;
                        // The next attempt reads the files again.
                        *member.client.lock() = None;
                        reason
                    }
                    Err(Failure::Stalled(reason)) => {
                        all_down = false;
                        reason
                    }
                };
                failures[index] = Some(format!("{}: {reason}", member.endpoint));
                self.preferred.store((index + 1) % count, Ordering::Relaxed);
                if time_left().is_zero() {
                    break;
                }
            }
            if all_down || time_left() <= ROUND_PAUSE {
                let failures: Vec<_> = failures.into_iter().flatten().collect();
                // A member that is merely down may come back with a good certificate.
                return Err(match rejections == count {
                    true => self.remote.tls_failed(failures.join("; ")),
                    false => self.remote.unavailable(failures.join("; ")),
                });
            }
            sleep(ROUND_PAUSE).await;
            limit = self.remote.timeout.min(limit * 2);
        }
    }

    async fn status(&self) -> Result<StatusResponse> {
        (self.request(|mut client| async move { client.status().await })).await
    }

    async fn is_shared(&self) -> Result<bool> {
        self.request(|mut client| async move {
            let ([start, end], count) = (OWN_KEYS, GetOptions::new().with_count_only());
            let before = client
                .get("\0", Some(count.clone().with_range(start)))
                .await?;
            let after = client.get(end, Some(count.with_from_key())).await?;
            Ok(before.count() + after.count() > 0)
        })
        .await
    }
}

#[async_trait]
impl MetadataStore for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.request(|client| async move {
            let mut reply = kv(&client).get(key, None).await?;
            Ok(reply.take_kvs().pop().map(|pair| pair.into_key_value().1))
        })
        .await
    }

    async fn put(
        &self,
        key: &str,
        value: &[u8],
        lease: Lease,
        when: Condition<'_>,
    ) -> Result<Option<Version>> {
        let put = || {
            let leased = PutOptions::new().with_lease(lease.id);
            transaction(when, TxnOp::put(key, value, Some(leased)))
        };
        self.request(|mut client| async move {
            let reply = match client.txn(put()).await {
                Err(error) if has_code(&error, Code::NotFound) => {
                    grant(&mut client, lease).await?;
                    client.txn(put()).await?
                }
                reply => reply?,
            };
            let revision = reply.header().map_or(0, |header| header.revision());
            Ok(reply.succeeded().then_some(version_at(revision)))
        })
        .await
    }

    async fn delete(&self, key: &str, when: Condition<'_>) -> Result<bool> {
        self.request(|mut client| async move {
            let delete = transaction(when, TxnOp::delete(key, None));
            Ok(client.txn(delete).await?.succeeded())
        })
        .await
    }

    async fn keep_alive(&self, key: &str, version: Version, lease: Lease) -> Result<bool> {
        self.request(|mut client| async move {
            let without_value = GetOptions::new().with_keys_only();
            let reply = client.get(key, Some(without_value)).await?;
            // A cluster that was wiped counts its revisions anew, so the lease must match too.
            let intact = reply.kvs().first().is_some_and(|pair| {
                version_at(pair.mod_revision()) == version && pair.lease() == lease.id
            });
            if !intact {
                return Ok(false);
            }
            match client.lease_keep_alive(lease.id).await {
                Ok(_) => Ok(true),
                Err(EtcdError::LeaseKeepAliveError(_)) => Ok(false),
                Err(error) => Err(error),
            }
        })
        .await
    }
}

#[async_trait]
impl CoordinationStore for EtcdStore {
    async fn commit(&self, when: &[Condition<'_>], changes: &[Change<'_>]) -> Result<bool> {
        self.request(|mut client| async move {
            let comparisons: Vec<_> = when.iter().copied().map(comparison).collect();
            let operation = |&(key, value): &Change<'_>| match value {
                Some(value) => TxnOp::put(key, value, None),
                None => TxnOp::delete(key, None),
            };
            let operations: Vec<_> = changes.iter().map(operation).collect();
            let commit = Txn::new().when(comparisons).and_then(operations);
            Ok(client.txn(commit).await?.succeeded())
        })
        .await
    }

    async fn next_value(&self, key: &str, seen: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        loop {
            let (value, mut watch) = self
                .request(|mut client| async move {
                    let mut reply = client.get(key, None).await?;
                    let revision = reply.header().map_or(0, |header| header.revision());
                    let onwards = WatchOptions::new().with_start_revision(revision + 1);
                    let value = reply.take_kvs().pop().map(|pair| pair.into_key_value().1);
                    Ok((value, client.watch(key, Some(onwards)).await?))
                })
                .await?;
            if value.as_deref() != seen {
                return Ok(value);
            }
            // An event is only a cue to read, as a member that lags would tell of old values.
            let watched = self.preferred.load(Ordering::Relaxed);
            while self.preferred.load(Ordering::Relaxed) == watched {
                match timeout(WATCH_CHECK, watch.message()).await {
                    Ok(Ok(Some(reply))) if reply.created() => continue,
                    Ok(Ok(Some(reply))) if !reply.canceled() => {}
                    Ok(_) => break,
                    Err(_silence) => {}
                }
                let value = self.get(key).await?;
                if value.as_deref() != seen {
                    return Ok(value);
                }
            }
            sleep(ROUND_PAUSE).await;
        }
    }

    /// A cluster that is restored from a snapshot gets a new id, if it is given a new token.
    async fn incarnation(&self, _leader_key: &str) -> Result<Incarnation> {
        let status = self.status().await?;
        let id = status.header().map_or(0, |header| header.cluster_id());
        Ok(Incarnation {
            id: format!("{id:x}"),
            is_durable: false,
            raft_term: status.raft_term(),
        })
    }

    /// etcd can only drop the history of all keys, so one that others use is left to its owner.
    async fn compact(&self) -> Result<()> {
        let status = self.status().await?;
        let used = status.raft_used_db_size();
        if used - self.least_bytes.fetch_min(used, Ordering::Relaxed) < HISTORY_BYTES {
            return Ok(());
        }
        if self.is_shared().await? {
            tracing::warn!(
                "etcd has grown to {} MiB, and holds keys of others, so this master does not \
                 compact it: start it with --auto-compaction-retention=5m",
                used >> 20
            );
        } else {
            let revision = status.header().map_or(0, |header| header.revision());
            self.request(|mut client| async move {
                match client.compact(revision, None).await {
                    // It has been compacted that far.
                    Err(error) if has_code(&error, Code::OutOfRange) => Ok(()),
                    reply => reply.map(drop),
                }
            })
            .await?;
        }
        self.least_bytes.store(used, Ordering::Relaxed);
        Ok(())
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EtcdStore").field(&self.remote).finish()
    }
}

struct Member {
    endpoint: String,
    tls: Option<TlsFiles>,
    client: Mutex<Option<Client>>,
}

impl Member {
    async fn attempt<T, F>(
        &self,
        call: &impl Fn(Client) -> F,
        limit: Duration,
    ) -> Result<T, Failure>
    where
        F: Future<Output = EtcdResult<T>>,
    {
        let once = || async { Ok(call(self.connect().await?).await?) };
        let attempt = async {
            match once().await {
                Err(Failure::HungUp(_)) if self.tls.is_some() => *self.client.lock() = None,
                outcome => return outcome,
            }
            // In TLS 1.3 the verdict on a client comes after the handshake, and gRPC mostly drops
            // it. But a member that has merely ended does not finish a second handshake.
            once().await.map_err(|failure| match failure {
                Failure::HungUp(_) => Failure::Tls(
                    "it hangs up after each handshake, as when it wants another client certificate"
                        .into(),
                ),
                failure => failure,
            })
        };
        match timeout(limit, attempt).await {
            Ok(reply) => reply,
            Err(_) => {
                // The connection may lead to a host that is gone, which TCP takes minutes to notice.
                *self.client.lock() = None;
                Err(Failure::Stalled(no_answer(limit)))
            }
        }
    }

    async fn connect(&self) -> Result<Client, Failure> {
        if let Some(client) = self.client.lock().clone() {
            return Ok(client);
        }
        // A member that is cut off from its leader then says so, instead of waiting for one.
        let options = ConnectOptions::new().with_require_leader(true);
        let client = match &self.tls {
            #[cfg(feature = "tls")]
            Some(files) => tls_client(&self.endpoint, options, files).await?,
            // Parsing has refused TLS if it is not compiled in.
            _ => Client::connect([&self.endpoint], Some(options)).await?,
        };
        Ok(self.client.lock().get_or_insert(client).clone())
    }
}

#[cfg(feature = "tls")]
async fn tls_client(
    endpoint: &str,
    options: ConnectOptions,
    files: &TlsFiles,
) -> Result<Client, Failure> {
    use etcd_client::{Certificate, Identity, TlsOptions};

    let pems = files
        .read()
        .await
        .map_err(|it| Failure::Tls(it.to_string()))?;
    let mut tls = match pems.cacert {
        Some(cacert) => TlsOptions::new().ca_certificate(Certificate::from_pem(cacert)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let Some((cert, key)) = pems.identity {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    // It dials at its first request, so only the certificates can be at fault here.
    let client = Client::connect([format!("https://{endpoint}")], Some(options.with_tls(tls)));
    client.await.map_err(|error| match error {
        EtcdError::TransportError(error) => Failure::Tls(root_cause(&error)),
        error => error.into(),
    })
}

enum Failure {
    /// The member cannot be reached.
    Down(String),
    /// The member has closed a connection that was made.
    HungUp(String),
    /// A certificate, which may be this member's alone, cannot be used or was turned down.
    Tls(String),
    /// The member is silent or has no leader, which an election may cure.
    Stalled(String),
    /// Every member would give the same answer.
    Refused(String),
}

impl From<EtcdError> for Failure {
    fn from(error: EtcdError) -> Self {
        let EtcdError::GRpcStatus(status) = error else {
            return Self::Down(error.to_string());
        };
        // Only a status that was made on this side, from a broken connection, has a source.
        if let Some(cause) = std::error::Error::source(&status) {
            let is_dialling = causes(cause).any(|it| it.is::<ConnectError>());
            return match root_cause(cause) {
                cause if is_rejection(&cause) => Self::Tls(cause),
                cause if is_dialling => Self::Down(cause),
                cause => Self::HungUp(cause),
            };
        }
        let message = status.message().to_owned();
        match status.code() {
            // etcd has one wording for its own limit, and gRPC another.
            _ if message.contains("too large") || message.contains("larger than max") => {
                Self::Refused(format!("{message}; raise etcd's --max-request-bytes"))
            }
            Code::InvalidArgument
            | Code::OutOfRange
            | Code::PermissionDenied
            | Code::ResourceExhausted
            | Code::Unauthenticated
            | Code::Unimplemented => Self::Refused(message),
            _ => Self::Stalled(message),
        }
    }
}

fn kv(client: &Client) -> KvClient {
    let limit = MAX_VALUE_BYTES + REPLY_OVERHEAD_BYTES;
    client.kv_client().max_decoding_message_size(limit)
}

fn transaction(when: Condition<'_>, operation: TxnOp) -> Txn {
    Txn::new().when([comparison(when)]).and_then([operation])
}

fn comparison(when: Condition<'_>) -> Compare {
    match when.value {
        Some(value) => Compare::value(when.key, CompareOp::Equal, value),
        None => Compare::version(when.key, CompareOp::Equal, 0),
    }
}

async fn grant(client: &mut Client, lease: Lease) -> EtcdResult<()> {
    let seconds = lease.ttl.as_secs_f64().ceil() as i64;
    let options = LeaseGrantOptions::new().with_id(lease.id);
    match client.lease_grant(seconds, Some(options)).await {
        // An earlier attempt, whose answer was lost, has granted it.
        Err(error) if has_code(&error, Code::FailedPrecondition) => Ok(()),
        reply => reply.map(drop),
    }
}

fn version_at(revision: i64) -> Version {
    Version(revision.cast_unsigned())
}

fn has_code(error: &EtcdError, code: Code) -> bool {
    matches!(error, EtcdError::GRpcStatus(status) if status.code() == code)
}
