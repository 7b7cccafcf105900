//! The health of each (local NIC, remote NIC) path of a link, and when to try one again.

use std::time::{Duration, Instant};

use te_metrics::rdma::{NicMetrics, PathGuard};
use transport_core::{PathState, PathStatus};

use crate::{
    failure::Failure,
    nic_set::{NicSet, PathId},
};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// For a path that has never worked while others do: most likely no cable joins the two NICs.
const LONGEST_BACKOFF_UNWIRED: Duration = Duration::from_secs(30);
/// Paths are probed only while the link is in use. An outage that nobody has confirmed for this
/// long is no reason to refuse a batch.
const OUTAGE_TTL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Paths {
    paths: Vec<Path>,
    remotes: usize,
    /// By rail: the remote NICs that work may count on.
    usable: Vec<NicSet>,
    metrics: Vec<NicMetrics>,
    /// How many failures in a row a path needs before it counts towards an outage.
    tries: u32,
}

#[derive(Debug, Default)]
struct Path {
    health: Health,
    /// The latest, until the path is live again.
    failure: Option<Failure>,
    counted: Option<PathGuard>,
    /// An attempt runs from the handshake until the connection has been released.
    in_attempt: bool,
    has_worked: bool,
    /// The round trip of the latest probe that was answered.
    latency: Duration,
    /// Failures since the path last carried data.
    failures: u32,
    /// Whether its last connection passed the probe and then failed with nothing carried.
    was_fruitless: bool,
}

#[derive(Debug, Default)]
enum Health {
    /// Work may wait for its probe.
    #[default]
    Unknown,
    Live,
    /// Its connection made room for another.
    Evicted,
    Down {
        since: Instant,
        /// Its back-off has been waived.
        is_hurried: bool,
    },
}

impl Paths {
    /// Work waits until each path has failed `tries` times in a row.
    pub(crate) fn new(locals: Vec<NicMetrics>, remotes: usize, tries: u32) -> Self {
        let count = locals.len() * remotes;
        let mut paths = Self {
            paths: (0..count).map(|_| Path::default()).collect(),
            remotes,
            usable: vec![NicSet::default(); locals.len()],
            metrics: locals,
            tries,
        };
        (0..count).for_each(|index| paths.update(paths.id(index), |_| ()));
        paths
    }

    /// The paths to connect and probe now. Each is in its attempt until [`finish`](Self::finish).
    /// `has_room` says whether a local NIC can connect without evicting.
    pub(crate) fn start_due(
        &mut self,
        in_use: bool,
        has_room: impl Fn(usize) -> bool,
        now: Instant,
    ) -> Vec<PathId> {
        let all_down = self.outage().is_some();
        let is_due = |(index, path): (usize, &Path)| {
            let id = self.id(index);
            let is_due = match path.health {
                Health::Unknown => in_use || path.has_worked,
                Health::Live => false,
                // Or the paths of one rail would evict each other for ever.
                Health::Evicted => {
                    in_use && (self.usable[id.local].is_empty() || has_room(id.local))
                }
                Health::Down { since, is_hurried } => {
                    is_hurried || (in_use && now >= since + path.backoff(all_down))
                }
            };
            (is_due && !path.in_attempt).then_some(id)
        };
        let due: Vec<_> = self.paths.iter().enumerate().filter_map(is_due).collect();
        for &id in &due {
            self.update(id, |path| {
                path.in_attempt = true;
                match &mut path.health {
                    Health::Down { is_hurried, .. } => *is_hurried = false,
                    health => *health = Health::Unknown,
                }
            });
        }
        due
    }

    pub(crate) fn finish(&mut self, id: PathId) {
        self.update(id, |path| path.in_attempt = false);
    }

    /// The probe was answered. Returns whether the path had failed.
    pub(crate) fn prove(&mut self, id: PathId, latency: Duration) -> bool {
        self.update(id, |path| {
            (path.health, path.has_worked, path.latency) = (Health::Live, true, latency);
            path.failure.take().is_some()
        })
    }

    pub(crate) fn evict(&mut self, id: PathId) {
        self.update(id, |path| path.health = Health::Evicted);
    }

    /// Makes every path that is down due, also on an idle link, and starts its back-off afresh.
    pub(crate) fn hurry(&mut self) {
        for path in &mut self.paths {
            if let Health::Down { is_hurried, .. } = &mut path.health {
                (*is_hurried, path.failures) = (true, 0);
            }
        }
    }

    /// The connection ended through no fault of the path.
    pub(crate) fn interrupt(&mut self, id: PathId, carried: bool) {
        self.update(id, |path| {
            path.forgive_if(carried);
            if matches!(path.health, Health::Live) {
                path.health = Health::Unknown;
            }
        });
    }

    /// The handshake, the probe or a transfer failed. Returns whether the path had been live.
    ///
    /// A live path gets a second chance at once: the peer may only have dropped the connection,
    /// and the next handshake will say why.
    pub(crate) fn fail(&mut self, id: PathId, carried: bool, why: Failure, now: Instant) -> bool {
        self.update(id, |path| {
            path.forgive_if(carried);
            path.failure = Some(why);
            let was_live = matches!(path.health, Health::Live);
            if was_live && !path.was_fruitless {
                path.was_fruitless = !carried;
                path.health = Health::Unknown;
            } else {
                path.failures = path.failures.saturating_add(1);
                let is_hurried = matches!(
                    path.health,
                    Health::Down {
                        is_hurried: true,
                        ..
                    }
                );
                path.health = Health::Down {
                    since: now,
                    is_hurried,
                };
            }
            was_live
        })
    }

    /// If every path is down, the latest to fail, with the time and the reason.
    pub(crate) fn outage(&self) -> Option<(Instant, PathId, &Failure)> {
        let mut paths = self.paths.iter().enumerate();
        let (since, index) =
            paths.try_fold(None, |latest, (index, path)| match path.health {
                Health::Down { since, .. } if path.failures >= self.tries => {
                    Some(latest.max(Some((since, index))))
                }
                _ => None,
            })??;
        Some((since, self.id(index), self.paths[index].failure.as_ref()?))
    }

    /// Forgets an outage that is too old to trust.
    pub(crate) fn reconsider(&mut self, now: Instant) {
        let outage = self.outage();
        if outage.is_some_and(|(since, ..)| now >= since + OUTAGE_TTL) {
            for index in 0..self.paths.len() {
                // An attempt that is still running has its result to come: the peer may be frozen.
                if !self.paths[index].in_attempt {
                    self.update(self.id(index), |path| path.health = Health::Unknown);
                }
            }
        }
    }

    pub(crate) fn usable(&self) -> &[NicSet] {
        &self.usable
    }

    pub(crate) fn is_down(&self, id: PathId) -> bool {
        self.paths[id.local * self.remotes + id.remote].state() == PathState::Down
    }

    /// The state of each path, its latest failure, and its latency if it is live.
    pub(crate) fn statuses(&self) -> impl Iterator<Item = (PathId, PathStatus)> {
        self.paths.iter().enumerate().map(|(index, path)| {
            let mut status = PathStatus::default();
            status.state = path.state();
            status.reason = path.failure.as_ref().map(Failure::to_string);
            status.latency = (status.state == PathState::Live).then_some(path.latency);
            (self.id(index), status)
        })
    }

    /// Applies `change`, and keeps the metrics and `usable` in step with it.
    fn update<T>(&mut self, id: PathId, change: impl FnOnce(&mut Path) -> T) -> T {
        let path = &mut self.paths[id.local * self.remotes + id.remote];
        let result = change(path);
        let reason = path.failure.as_ref().map_or("", |why| why.kind.label());
        path.counted = Some(self.metrics[id.local].count_path(path.state().as_str(), reason));
        // Work waits for a preferred path's first probe, but not for one that has just failed.
        let is_usable = matches!(path.health, Health::Live | Health::Unknown);
        self.usable[id.local].set(id.remote, is_usable && path.failure.is_none());
        result
    }

    fn id(&self, index: usize) -> PathId {
        PathId {
            local: index / self.remotes,
            remote: index % self.remotes,
        }
    }
}

impl Path {
    fn state(&self) -> PathState {
        match self.health {
            Health::Live => PathState::Live,
            Health::Down { .. } => PathState::Down,
            Health::Unknown if self.in_attempt => PathState::Probing,
            Health::Unknown | Health::Evicted => PathState::Idle,
        }
    }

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
    use crate::failure::FailureKind;

    const FIRST: PathId = PathId {
        local: 0,
        remote: 0,
    };
    const SECOND: PathId = PathId {
        local: 0,
        remote: 1,
    };

    fn paths(locals: usize, remotes: usize) -> Paths {
        Paths::new(vec![NicMetrics::new("nic"); locals], remotes, 0)
    }

    fn silent() -> Failure {
        FailureKind::NoAnswer.because("silent")
    }

    fn fail(paths: &mut Paths, id: PathId, carried: bool, now: Instant) {
        paths.fail(id, carried, silent(), now);
        paths.finish(id);
    }

    /// Fails `id` each time it comes due, and returns the waits in milliseconds.
    fn backoffs(paths: &mut Paths, id: PathId, mut now: Instant) -> Vec<u128> {
        let wait = |_| {
            fail(paths, id, false, now);
            let failed = now;
            while paths.start_due(true, |_| true, now) != [id] {
                now += Duration::from_millis(100);
            }
            (now - failed).as_millis()
        };
        (0..10).map(wait).collect()
    }

    #[test]
    fn all_paths_start_together_on_first_use() {
        let (mut paths, now) = (paths(2, 3), Instant::now());
        assert_eq!(paths.start_due(false, |_| true, now), []);
        assert_eq!(paths.start_due(true, |_| true, now).len(), 6);
        assert_eq!(paths.start_due(true, |_| true, now), []);
    }

    #[test]
    fn back_off_doubles_and_is_longest_for_a_path_that_nothing_needs() {
        let (mut alone, mut spare, now) = (paths(1, 1), paths(1, 2), Instant::now());
        assert_eq!(
            backoffs(&mut alone, FIRST, now),
            [100, 200, 400, 800, 1600, 2000, 2000, 2000, 2000, 2000]
        );
        spare.prove(FIRST, Duration::ZERO);
        assert_eq!(backoffs(&mut spare, SECOND, now)[8..], [25_600, 30_000]);
    }

    #[test]
    fn an_outage_needs_a_failed_probe_on_every_path() {
        let (mut paths, now) = (paths(1, 2), Instant::now());
        paths.prove(FIRST, Duration::ZERO);
        fail(&mut paths, SECOND, false, now);
        fail(&mut paths, FIRST, true, now);
        assert_eq!(paths.outage(), None);
        assert_eq!(paths.start_due(false, |_| true, now), [FIRST]);
        fail(&mut paths, FIRST, false, now);
        assert_eq!(paths.outage(), Some((now, SECOND, &silent())));
    }

    #[test]
    fn a_path_that_passes_probes_but_no_data_goes_down() {
        let (mut paths, now) = (paths(1, 1), Instant::now());
        for is_down in [false, true, true] {
            paths.prove(FIRST, Duration::ZERO);
            fail(&mut paths, FIRST, false, now);
            assert_eq!(paths.outage().is_some(), is_down);
        }
    }

    #[test]
    fn an_idle_link_probes_nothing_and_forgets_its_outage() {
        let (mut paths, now) = (paths(1, 1), Instant::now());
        fail(&mut paths, FIRST, false, now);
        paths.reconsider(now + LONGEST_BACKOFF);
        assert!(paths.outage().is_some());

        let later = now + OUTAGE_TTL;
        assert_eq!(paths.start_due(false, |_| true, later), []);
        paths.reconsider(later);
        assert_eq!(paths.outage(), None);
    }
}
