//! The health of each (local NIC, remote NIC) path of a link, and when to try one again.

use std::time::{Duration, Instant};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// For a path that has never worked while others do: most likely no cable joins the two NICs.
const LONGEST_BACKOFF_UNWIRED: Duration = Duration::from_secs(30);
/// Paths are probed only while the link is in use. An outage that nobody has confirmed for this
/// long is no reason to refuse a batch.
const OUTAGE_SHELF_LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathId {
    pub local: usize,
    pub remote: usize,
}

#[derive(Debug)]
pub(crate) struct Paths {
    paths: Vec<Path>,
    remotes: usize,
}

#[derive(Debug, Default)]
struct Path {
    health: Health,
    /// An attempt runs from the handshake until the connection has been released.
    in_attempt: bool,
    has_worked: bool,
    /// Failures since the path last carried data.
    failures: u32,
    /// Whether its last connection passed the probe and then failed with nothing carried.
    was_fruitless: bool,
}

#[derive(Debug, Default)]
enum Health {
    /// Work may wait for the verdict.
    #[default]
    Unknown,
    Live,
    Down {
        since: Instant,
        reason: String,
    },
}

impl Paths {
    pub(crate) fn new(locals: usize, remotes: usize) -> Self {
        Self {
            paths: (0..locals * remotes).map(|_| Path::default()).collect(),
            remotes,
        }
    }

    /// The paths to connect and probe now. Each is in its attempt until [`finish`](Self::finish).
    pub(crate) fn start_due(&mut self, in_use: bool, now: Instant) -> Vec<PathId> {
        let all_down = self.outage().is_some();
        let mut due = Vec::new();
        for (index, path) in self.paths.iter_mut().enumerate() {
            let is_due = match path.health {
                Health::Unknown => in_use || path.has_worked,
                Health::Live => false,
                Health::Down { since, .. } => in_use && now >= since + path.backoff(all_down),
            };
            if is_due && !path.in_attempt {
                path.in_attempt = true;
                due.push(PathId {
                    local: index / self.remotes,
                    remote: index % self.remotes,
                });
            }
        }
        due
    }

    pub(crate) fn finish(&mut self, id: PathId) {
        self.path(id).in_attempt = false;
    }

    /// The probe was answered. Returns whether the path had been down.
    pub(crate) fn prove(&mut self, id: PathId) -> bool {
        let path = self.path(id);
        let was_down = matches!(path.health, Health::Down { .. });
        (path.health, path.has_worked) = (Health::Live, true);
        was_down
    }

    /// The connection ended through no fault of the path.
    pub(crate) fn interrupt(&mut self, id: PathId, carried: bool) {
        let path = self.path(id);
        path.forgive_if(carried);
        if matches!(path.health, Health::Live) {
            path.health = Health::Unknown;
        }
    }

    /// The handshake, the probe or a transfer failed. Returns whether the path had been live.
    ///
    /// A live path gets a second chance at once: the peer may only have dropped the connection,
    /// and the next handshake will say why.
    pub(crate) fn fail(&mut self, id: PathId, carried: bool, reason: String, now: Instant) -> bool {
        let path = self.path(id);
        path.forgive_if(carried);
        let was_live = matches!(path.health, Health::Live);
        if was_live && !path.was_fruitless {
            path.was_fruitless = !carried;
            path.health = Health::Unknown;
        } else {
            path.failures = path.failures.saturating_add(1);
            path.health = Health::Down { since: now, reason };
        }
        was_live
    }

    /// If every path is down, the latest failure and its time.
    pub(crate) fn outage(&self) -> Option<(Instant, &str)> {
        self.paths
            .iter()
            .try_fold(None, |latest, path| match &path.health {
                Health::Down { since, reason } => Some(latest.max(Some((*since, reason.as_str())))),
                _ => None,
            })?
    }

    /// Forgets an outage that is too old to trust.
    pub(crate) fn reconsider(&mut self, now: Instant) {
        let outage = self.outage();
        if outage.is_some_and(|(since, _)| now >= since + OUTAGE_SHELF_LIFE) {
            // An attempt that is still running has its verdict to come: the peer may be frozen.
            for path in self.paths.iter_mut().filter(|path| !path.in_attempt) {
                path.health = Health::Unknown;
            }
        }
    }

    fn path(&mut self, id: PathId) -> &mut Path {
        &mut self.paths[id.local * self.remotes + id.remote]
    }
}

impl Path {
    fn forgive_if(&mut self, carried: bool) {
        if carried {
            (self.failures, self.was_fruitless) = (0, false);
        }
    }

    fn backoff(&self, all_down: bool) -> Duration {
        let longest = match self.has_worked || all_down {
            true => LONGEST_BACKOFF,
            false => LONGEST_BACKOFF_UNWIRED,
        };
        let doublings = self.failures.saturating_sub(1).min(16);
        longest.min(FIRST_BACKOFF * (1 << doublings))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: PathId = PathId {
        local: 0,
        remote: 0,
    };
    const SECOND: PathId = PathId {
        local: 0,
        remote: 1,
    };

    fn fail(paths: &mut Paths, id: PathId, carried: bool, now: Instant) {
        paths.fail(id, carried, "silent".into(), now);
        paths.finish(id);
    }

    /// Fails `id` each time it comes due, and returns the waits in milliseconds.
    fn backoffs(paths: &mut Paths, id: PathId, mut now: Instant) -> Vec<u128> {
        let wait = |_| {
            fail(paths, id, false, now);
            let failed = now;
            while paths.start_due(true, now) != [id] {
                now += Duration::from_millis(100);
            }
            (now - failed).as_millis()
        };
        (0..10).map(wait).collect()
    }

    #[test]
    fn all_paths_start_together_on_first_use() {
        let (mut paths, now) = (Paths::new(2, 3), Instant::now());
        assert_eq!(paths.start_due(false, now), []);
        assert_eq!(paths.start_due(true, now).len(), 6);
        assert_eq!(paths.start_due(true, now), []);
    }

    #[test]
    fn back_off_doubles_and_is_longest_for_a_path_that_nothing_needs() {
        let (mut alone, mut spare, now) = (Paths::new(1, 1), Paths::new(1, 2), Instant::now());
        assert_eq!(
            backoffs(&mut alone, FIRST, now),
            [100, 200, 400, 800, 1600, 2000, 2000, 2000, 2000, 2000]
        );
        spare.prove(FIRST);
        assert_eq!(backoffs(&mut spare, SECOND, now)[8..], [25_600, 30_000]);
    }

    #[test]
    fn an_outage_needs_a_failed_probe_on_every_path() {
        let (mut paths, now) = (Paths::new(1, 2), Instant::now());
        paths.prove(FIRST);
        fail(&mut paths, SECOND, false, now);
        fail(&mut paths, FIRST, true, now);
        assert_eq!(paths.outage(), None);
        assert_eq!(paths.start_due(false, now), [FIRST]);
        fail(&mut paths, FIRST, false, now);
        assert_eq!(paths.outage(), Some((now, "silent")));
    }

    #[test]
    fn a_path_that_passes_probes_but_no_data_goes_down() {
        let (mut paths, now) = (Paths::new(1, 1), Instant::now());
        for is_down in [false, true, true] {
            paths.prove(FIRST);
            fail(&mut paths, FIRST, false, now);
            assert_eq!(paths.outage().is_some(), is_down);
        }
    }

    #[test]
    fn an_idle_link_probes_nothing_and_forgets_its_outage() {
        let (mut paths, now) = (Paths::new(1, 1), Instant::now());
        fail(&mut paths, FIRST, false, now);
        paths.reconsider(now + LONGEST_BACKOFF);
        assert!(paths.outage().is_some());

        let later = now + OUTAGE_SHELF_LIFE;
        assert_eq!(paths.start_due(false, later), []);
        paths.reconsider(later);
        assert_eq!(paths.outage(), None);
    }
}
