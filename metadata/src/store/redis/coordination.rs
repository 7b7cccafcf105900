//! Elections on redis, whose replication is asynchronous and whose primary never learns that it
//! has been replaced.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use ::redis::{InfoDict, RedisResult, cmd, pipe};
use async_trait::async_trait;
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::{RedisStore, dial, replicas::Address};
use crate::{
    Condition, MetadataStore, Result,
    store::{Change, CoordinationStore, Incarnation, tls::is_rejection},
};

/// The first `ARGV[1]` keys are checked and the others changed. Each has two arguments: whether it
/// has a value, and which.
const COMMIT: &str = "
    local conditions = tonumber(ARGV[1])
    for i = 1, conditions do
        if redis.call('GET', KEYS[i]) ~= (ARGV[2 * i] == '1' and ARGV[2 * i + 1]) then return 0 end
    end
    for i = conditions + 1, #KEYS do
        if ARGV[2 * i] == '1' then redis.call('SET', KEYS[i], ARGV[2 * i + 1])
        else redis.call('DEL', KEYS[i]) end
    end
    return 1";

/// How often a key is read while waiting for it to change. Keyspace notifications would need the
/// server to be set up for them.
const POLL_PERIOD: Duration = Duration::from_millis(150);
/// A key that stays absent may be set on a new primary.
const VACANT_POLLS_PER_DIAL: u64 = 4;

#[async_trait]
impl CoordinationStore for RedisStore {
    async fn commit(&self, when: &[Condition<'_>], changes: &[Change<'_>]) -> Result<bool> {
        let checks = when.iter().map(|check| (check.key, check.value));
        let (keys, values): (Vec<_>, Vec<_>) = checks.chain(changes.iter().copied()).unzip();
        let mut script = cmd("EVAL");
        script.arg(COMMIT).arg(keys.len()).arg(keys).arg(when.len());
        for value in values {
            script.arg(value.is_some()).arg(value.unwrap_or_default());
        }
        let has_landed = self.request(&script).await?;
        if has_landed {
            self.await_replicas().await;
        }
        Ok(has_landed)
    }

    async fn next_value(&self, key: &str, seen: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let mut polls = 0;
        loop {
            let value = self.get(key).await?;
            if value.as_deref() != seen {
                return Ok(value);
            }
            sleep(POLL_PERIOD).await;
            polls += 1;
            if value.is_none() && polls % VACANT_POLLS_PER_DIAL == 0 {
                self.redial().await;
            }
        }
    }

    async fn incarnation(&self, leader_key: &str) -> Result<Incarnation> {
        self.redial().await;
        let info: InfoDict = self.request(&cmd("INFO")).await?;
        let run_id = info.get::<String>("run_id");
        let run_id = run_id.ok_or_else(|| self.remote.refused("its INFO has no run_id"))?;
        if !is_primary(&info) {
            return Err(self.remote.unavailable("it is a replica"));
        }
        self.replicas.lock().update(Instant::now(), &run_id, &info);
        self.check_suspects(leader_key).await?;

        // Set by each promotion, so that it tells a failover and back from no failover.
        let promotion = info.get::<String>("master_replid2").unwrap_or_default();
        let promotion = promotion.trim_matches('0');
        let is_alone = promotion.is_empty() && info.get("repl_backlog_active") == Some(0);
        Ok(Incarnation {
            id: run_id + promotion,
            is_durable: is_alone && info.get("aof_enabled") == Some(1) && self.syncs().await?,
            raft_term: 0,
        })
    }
}

impl RedisStore {
    /// The limit on a step that a request can do without.
    fn short_wait(&self) -> Duration {
        self.remote.timeout / 4
    }

    /// Moves to the server that the address leads to now. A failover may have moved a name, an IP
    /// address or a proxy, and left the old connection working.
    async fn redial(&self) {
        if let Ok(Ok(connection)) = timeout(self.short_wait(), dial(&self.server)).await
            && let Ok(mut slot) = self.connection.try_lock()
        {
            *slot = Some(connection);
        }
    }

    /// Lets the last write outlive a failover. If it does not, the incarnation shows that.
    async fn await_replicas(&self) {
        let count = self.replicas.lock().in_step();
        if count == 0 {
            return;
        }
        let mut wait = cmd("WAIT");
        wait.arg(count)
            .arg(self.short_wait().as_millis().to_string());
        match self.request::<usize>(&wait).await {
            Ok(reached) if reached >= count => {}
            outcome => tracing::debug!(?outcome, count, "not every replica has the last write"),
        }
    }

    /// Fails if a former replica has become a primary on which `leader_key` is held.
    async fn check_suspects(&self, leader_key: &str) -> Result<()> {
        let suspects = self.replicas.lock().suspects();
        let ask = |address| timeout(self.short_wait(), self.has_leader(address, leader_key));
        let answers = join_all(suspects.iter().map(ask)).await;
        for (address, answer) in suspects.into_iter().zip(answers) {
            if let Ok(Err(error)) = &answer
                && is_rejection(&error.to_string())
            {
                self.unverified_replica_warning.call_once(|| {
                    tracing::warn!(?address, %error, "a failover to this replica would go unseen");
                });
            }
            if matches!(answer, Ok(Ok(true))) {
                let (host, port) = &address;
                let reason = format!("it has failed over to {host}, port {port}; use that server");
                self.replicas.lock().convict(Instant::now(), address);
                return Err(self.remote.unavailable(reason));
            }
        }
        Ok(())
    }

    async fn has_leader(&self, (host, port): &Address, leader_key: &str) -> RedisResult<bool> {
        let mut replica = self.server.clone();
        (replica.host, replica.port) = (host.clone(), *port);
        let mut questions = pipe();
        questions.cmd("INFO").arg("replication").get(leader_key);
        let (info, leader): (InfoDict, Option<Vec<u8>>) =
            questions.query_async(&mut dial(&replica).await?).await?;
        Ok(is_primary(&info) && leader.is_some())
    }

    /// Whether it syncs every write before it answers. A user who may not ask gets `false`.
    async fn syncs(&self) -> Result<bool> {
        let mut question = cmd("CONFIG");
        question.arg("GET").arg("*appendfsync*");
        match self.request::<HashMap<String, String>>(&question).await {
            Ok(settings) => {
                let is = |name, value| settings.get(name).is_some_and(|it| it == value);
                Ok(is("appendfsync", "always") && is("no-appendfsync-on-rewrite", "no"))
            }
            Err(error @ crate::Error::Unavailable { .. }) => Err(error),
            Err(_) => Ok(false),
        }
    }
}

fn is_primary(info: &InfoDict) -> bool {
    info.get::<String>("role")
        .is_none_or(|role| role == "master")
}
