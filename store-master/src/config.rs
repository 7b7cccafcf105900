use std::time::Duration;

use store_protocol::limits::MAX_SOFT_PIN;

use crate::Error;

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
    /// How long a donor may be silent before its copies leave the index, and a client before its
    /// queue pairs leave the metrics. Default: 10 s.
    pub donor_timeout: Duration,
    /// The most objects in the index. Default: 100 million.
    pub max_objects: u32,
    /// How long a soft pin lasts if its put does not say. At most 24 h. Default: 30 min.
    pub soft_pin_ttl: Duration,
    /// Whether soft-pinned objects are evicted once no others can be. Default: true.
    pub evict_soft_pinned: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(10),
            guard: Duration::from_secs(2),
            reservation: Duration::from_secs(5),
            donor_timeout: Duration::from_secs(10),
            max_objects: 100_000_000,
            soft_pin_ttl: Duration::from_secs(30 * 60),
            evict_soft_pinned: true,
        }
    }
}

impl Config {
    /// The period of heartbeats and timers. A guard is shortened by the age of the last heartbeat.
    pub(crate) fn tick(&self) -> Duration {
        (self.guard / 8).min(Duration::from_millis(250))
    }

    /// How often clients renew the holds that they still need.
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
        let outlasts_heartbeats = self.donor_timeout >= 4 * self.tick();
        check(
            outlasts_heartbeats,
            "donor_timeout",
            "at least 1 s, or half the guard",
        )?;
        check(self.lease <= 365 * DAY, "lease", "at most a year")?;
        let is_valid = self.soft_pin_ttl <= MAX_SOFT_PIN;
        check(is_valid, "soft_pin_ttl", "at most 24 h")?;
        let is_valid = (1..=1 << 31).contains(&self.max_objects);
        check(is_valid, "max_objects", "between 1 and 2^31")
    }
}
