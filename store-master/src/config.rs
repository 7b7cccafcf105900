use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use metadata::MasterAddress;
use store_protocol::limits::{MAX_SOFT_PIN, MAX_TENANTS};
use store_protocol::{DiskGrant, Tenant};

use crate::{Error, Secret, TrustedNetworks};

/// A master's settings. Start from [`Config::default`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How long an exists or a get keeps an object from eviction and from an unforced remove.
    /// It may be zero. Default: 10 s.
    pub lease: Duration,
    /// How long a get's space is kept from reuse if the reader neither ends nor renews its read.
    /// Default: 2 s.
    pub guard: Duration,
    /// How long a writer may be silent before its put is revoked. Default: 5 s.
    pub reservation: Duration,
    /// How long a donor may be absent before its copies leave the index and are rebuilt elsewhere,
    /// and a client before its queue pairs leave the metrics. Default: 10 s.
    pub donor_timeout: Duration,
    /// How long a donor that has been cut off, or has stopped and has a disk, may take to return
    /// with its copies. Default: 1 h.
    pub disk_grace: Duration,
    /// How long calls to a new master wait for an earlier master's donors to turn up, or to send
    /// more of their manifests. Default: 500 ms.
    pub recovery_wait: Duration,
    /// The rate at which lost copies are rebuilt, over all donors. Zero rebuilds none.
    /// Default: 256 MiB.
    pub repair_bytes_per_second: u64,
    /// The bytes of the master's memory that the index may take, keys included. Default: 16 GiB.
    pub index_budget: u64,
    /// Evicts ahead of need. Default: none, so a full store uses all its memory.
    pub watermark: Option<Watermark>,
    /// Whether an object that no disk takes is evicted from memory. If false, objects leave memory
    /// only for a disk, any donor's, and a put that finds no room is refused. Default: true.
    pub evict_from_memory: bool,
    /// Whether a full disk evicts its oldest objects. Default: true.
    pub evict_from_disk: bool,
    /// Where donors that have no disk of their own get one. Default: nowhere.
    pub disk_grant: Option<DiskGrant>,
    /// Whether puts stay on their writer's host unless it is full while another has free room.
    /// Default: false, so they follow their prompt and move on to where eviction costs least.
    pub local_first: bool,
    /// The memory that each tenant may fill. One that is left out cannot write. Default: no quotas,
    /// so tenants have their own keys and share all the memory.
    pub quotas: Option<Quotas>,
    /// How long a soft pin lasts if its put does not say. At most 24 h. Default: 30 min.
    pub soft_pin_ttl: Duration,
    /// A put's longer soft pin is cut to this. Default: 24 h, the most that a put may ask.
    pub max_soft_pin_ttl: Duration,
    /// Whether soft-pinned objects are evicted once no others can be. Default: true.
    pub evict_soft_pinned: bool,
    /// The bounds on copy and move tasks.
    pub tasks: TaskLimits,
    /// The etcd or redis where masters elect their leader. Default: none, so it leads alone.
    pub election: Option<MasterAddress>,
    /// The `host` or `host:port` that an elected master publishes. Default: where it listens.
    pub advertised_address: Option<String>,
    /// How long an elected master leads without a renewal, from 100 ms to an hour. The same for
    /// all masters of an election. Default: 2 s.
    pub leader_lease: Duration,
    /// Where a master with no election records which donors its successor may believe. It does not
    /// start if it cannot use this file. Default: a file in `state_dir`.
    pub roster_file: Option<PathBuf>,
    /// The folder for the roster if no `roster_file` is given, where it is named after the port. A
    /// master that cannot use it relies on the donors' copies. Default: `kvferry` in
    /// `$XDG_STATE_HOME`, or in `~/.local/state`.
    pub state_dir: Option<PathBuf>,
    /// The cluster secret, which clients and donors must share. Default: none.
    pub secret: Option<Secret>,
    /// Whose hosts may call where there is no secret, and the port is not on loopback. Default: the
    /// private ranges and this host's own subnets.
    pub trusted_networks: TrustedNetworks,
    /// Tells cache-aware routers which keys the store holds. Default: none.
    pub kv_events: Option<KvEvents>,
}

/// Each tenant's quota, in bytes of memory.
pub type Quotas = BTreeMap<Tenant, u64>;

/// The bounds on copy and move tasks, over all tenants. Start from the default and change fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TaskLimits {
    /// How many may wait for their turn before more are refused. Default: 10,000.
    pub max_pending: usize,
    /// How many may be under way. Default: 10,000.
    pub max_processing: usize,
    /// How many of those that have ended can still be asked about. Default: 10,000.
    pub max_finished: usize,
    /// How often one tries again after finding no room or failing to read. Default: 10.
    pub max_retries: u32,
    /// How long one may wait for its turn. Default: 5 min.
    pub pending_timeout: Option<Duration>,
    /// How long one may take from then. Default: 5 min.
    pub processing_timeout: Option<Duration>,
}

impl Default for TaskLimits {
    fn default() -> Self {
        let timeout = Some(Duration::from_secs(5 * 60));
        Self {
            max_pending: 10_000,
            max_processing: 10_000,
            max_finished: 10_000,
            max_retries: 10,
            pending_timeout: timeout,
            processing_timeout: timeout,
        }
    }
}

/// How full a store gets before it evicts ahead of need.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watermark {
    pub(crate) high: f64,
    pub(crate) ratio: f64,
}

impl Watermark {
    /// Once more than the share `high` of the memory is in use, evicts down to `high - ratio`.
    pub fn new(high: f64, ratio: f64) -> Self {
        Self { high, ratio }
    }
}

/// The settings of a master's [KV events](Config::kv_events).
///
/// Each ZeroMQ SUB socket that connects is told of every readable key, and then of each change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KvEvents {
    /// The `host:port` to listen on, where port 0 picks a free one.
    pub address: String,
    /// The name of this store in every event.
    pub backend_id: String,
    /// Whether events name their key. If false, only keys that are numbers are told. Default: true.
    pub emit_object_key: bool,
    /// Whether events also have the fields of vLLM's and SGLang's. Default: true.
    pub emit_legacy_compat: bool,
    /// The changes by which a subscriber may lag before it is told everything anew. They take at
    /// most 256 MiB. Default: 65,536.
    pub queue_capacity: usize,
    /// Must be true beside a [secret](Config::secret). Routers cannot prove that, so whoever
    /// is on a trusted network learns the keys of all tenants. Default: false.
    pub is_public: bool,
    /// Repeated in every event. Default: none.
    pub model_name: Option<String>,
    /// The same.
    pub block_size: Option<u32>,
    /// The same.
    pub additional_salt: Option<String>,
    /// The same.
    pub lora_name: Option<String>,
    /// The same.
    pub dp_rank: Option<u32>,
}

impl KvEvents {
    /// The default settings, with the two that have no default.
    pub fn new(address: impl Into<String>, backend_id: impl Into<String>) -> Self {
        Self {
            address: address.into(),
            backend_id: backend_id.into(),
            emit_object_key: true,
            emit_legacy_compat: true,
            queue_capacity: 1 << 16,
            is_public: false,
            model_name: None,
            block_size: None,
            additional_salt: None,
            lora_name: None,
            dp_rank: None,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(10),
            guard: Duration::from_secs(2),
            reservation: Duration::from_secs(5),
            donor_timeout: Duration::from_secs(10),
            disk_grace: Duration::from_secs(60 * 60),
            recovery_wait: Duration::from_millis(500),
            repair_bytes_per_second: 256 << 20,
            index_budget: 16 << 30,
            watermark: None,
            evict_from_memory: true,
            evict_from_disk: true,
            disk_grant: None,
            local_first: false,
            quotas: None,
            soft_pin_ttl: Duration::from_secs(30 * 60),
            max_soft_pin_ttl: MAX_SOFT_PIN,
            evict_soft_pinned: true,
            tasks: TaskLimits::default(),
            election: None,
            advertised_address: None,
            leader_lease: Duration::from_secs(2),
            roster_file: None,
            state_dir: state_home().map(|it| it.join("kvferry")),
            secret: None,
            trusted_networks: TrustedNetworks::default(),
            kv_events: None,
        }
    }
}

impl Config {
    /// The period of heartbeats and timers. A guard is shortened by the age of the last heartbeat.
    pub(crate) fn tick(&self) -> Duration {
        (self.guard / 8).min(Duration::from_millis(250))
    }

    /// The silence after which a donor counts as absent.
    pub(crate) fn absence_timeout(&self) -> Duration {
        self.guard.max(Duration::from_secs(1))
    }

    /// How often clients renew the guards and reservations that they still need.
    pub(crate) fn renewal(&self) -> Duration {
        self.guard.min(self.reservation) / 4
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        let check = |is_valid: bool, setting, expected| {
            let error = Error::Config { setting, expected };
            is_valid.then_some(()).ok_or(error)
        };
        let timers = [
            ("guard", self.guard),
            ("reservation", self.reservation),
            ("donor_timeout", self.donor_timeout),
        ];
        for (setting, value) in timers {
            let is_valid = (Duration::from_millis(10)..=DAY).contains(&value);
            check(is_valid, setting, "between 10 ms and 24 h")?;
        }
        let is_valid = self.donor_timeout >= 4 * self.tick();
        check(is_valid, "donor_timeout", "at least 1 s, or half the guard")?;
        let is_valid = self.election.is_none() || self.roster_file.is_none();
        let expected = "left out with an election, whose store keeps the roster";
        check(is_valid, "roster_file", expected)?;
        check(self.lease <= 365 * DAY, "lease", "at most a year")?;
        check(self.disk_grace <= 30 * DAY, "disk_grace", "at most 30 days")?;
        let is_valid = self.soft_pin_ttl <= MAX_SOFT_PIN;
        check(is_valid, "soft_pin_ttl", "at most 24 h")?;
        check(self.recovery_wait <= DAY, "recovery_wait", "at most 24 h")?;
        let is_valid = self.watermark.is_none_or(|Watermark { high, ratio }| {
            0.0 < high && high <= 1.0 && (0.0..=high).contains(&ratio)
        });
        let expected = "a share above 0 and at most 1, with a ratio between 0 and that";
        check(is_valid, "watermark", expected)?;
        if let Some(events) = &self.kv_events {
            let is_valid = events.is_public || self.secret.is_none();
            let expected = "true beside a secret, which subscribers cannot prove";
            check(is_valid, "kv_events.is_public", expected)?;
            let is_valid = events.queue_capacity > 0;
            check(is_valid, "kv_events.queue_capacity", "at least 1")?;
        }
        self.quotas.iter().try_for_each(validate_quotas)?;
        let is_valid = self.index_budget >= 1 << 10;
        check(is_valid, "index_budget", "at least 1 KiB")
    }
}

fn state_home() -> Option<PathBuf> {
    let given = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let given = given.filter(|it| it.is_absolute());
    given.or_else(|| Some(env::home_dir()?.join(".local/state")))
}

pub(crate) fn validate_quotas(quotas: &Quotas) -> Result<(), Error> {
    let is_valid = quotas.len() < MAX_TENANTS && quotas.values().all(|&bytes| bytes > 0);
    is_valid.then_some(()).ok_or(Error::Config {
        setting: "quotas",
        expected: "for fewer than 4,096 tenants, and each at least a byte",
    })
}
