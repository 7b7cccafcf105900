//! The health of each (local NIC, remote NIC) path of a link, and when to try one again.

use std::time::{Duration, Instant};

use te_metrics::rdma::{NicMetrics, PathGuard};
use transport_core::{PathState, PathStatus};

use crate::{
    failure::Failure,
    lane::Role,
    nic_set::{MAX_NICS, NicSet, PathId},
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
    /// By rail: the remote NICs that answer.
    live: Vec<NicSet>,
    /// While nothing has gone wrong, every path is expected to answer, and work waits for its best.
    expected: Option<Vec<NicSet>>,
    /// Where the choice among equal paths starts, so that links spread over the NICs.
    favourite: PathId,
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
    attempt: Option<Role>,
    is_widened: bool,
    /// When it last went down.
    failed: Option<Instant>,
    /// Its back-off has been waived.
    is_hurried: bool,
    has_worked: bool,
    /// The round trip of the latest probe that was answered.
    latency: Duration,
    /// Failures since the path last carried data.
    failures: u32,
    /// Whether its last connection passed the probe and then failed with nothing carried.
    was_fruitless: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Health {
    /// It has no connection, and nothing is known against it.
    #[default]
    Idle,
    Probing,
    Live,
    /// It was live, and gets a second chance at once: the peer may only have dropped the
    /// connection, and the next handshake will say why.
    Broken,
    Down,
}

impl Paths {
    /// Work waits until each path has failed `tries` times in a row.
    pub(crate) fn new(locals: Vec<NicMetrics>, remotes: usize, tries: u32) -> Self {
        let count = locals.len() * remotes;
        let mut paths = Self {
            paths: (0..count).map(|_| Path::default()).collect(),
            remotes,
            live: vec![NicSet::default(); locals.len()],
            expected: Some(vec![NicSet::ALL; locals.len()]),
            favourite: PathId {
                local: fastrand::usize(..locals.len()),
                remote: fastrand::usize(..remotes),
            },
            metrics: locals,
            tries,
        };
        paths.ids().for_each(|id| paths.update(id, |_| ()));
        paths
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = PathId> + use<> {
        let remotes = self.remotes;
        (0..self.live.len())
            .flat_map(move |local| (0..remotes).map(move |remote| PathId { local, remote }))
    }

    /// The best of the idle paths that `allow` picks: on the NICs that have been tried least, and
    /// between NICs of the same rank, which a rail-optimised fabric puts on one switch.
    pub(super) fn choose(&self, allow: impl Fn(PathId) -> bool) -> Option<PathId> {
        let (locals, remotes) = (self.live.len(), self.remotes);
        let (mut by_local, mut by_remote) = ([0u8; MAX_NICS], [0u8; MAX_NICS]);
        for id in self.ids().filter(|&id| !self.get(id).is_free()) {
            by_local[id.local] += 1;
            by_remote[id.remote] += 1;
        }
        let free = self.ids().filter(|&id| self.get(id).is_free() && allow(id));
        free.min_by_key(|id| {
            (
                by_local[id.local] + by_remote[id.remote],
                locals == remotes && id.local != id.remote,
                (id.local + locals - self.favourite.local) % locals,
                (id.remote + remotes - self.favourite.remote) % remotes,
            )
        })
    }

    /// The paths that have failed and are to be tried again now, the likeliest to work first.
    pub(super) fn due_retries(&self, in_use: bool, now: Instant) -> Vec<PathId> {
        let all_down = self.outage().is_some();
        let is_due = |path: &Path| match (path.health, path.failed) {
            _ if path.attempt.is_some() => false,
            (Health::Down, Some(since)) => {
                path.is_hurried || (in_use && now >= since + path.backoff(all_down))
            }
            (health, _) => health == Health::Broken,
        };
        let mut due: Vec<_> = self.ids().filter(|&id| is_due(self.get(id))).collect();
        due.sort_by_key(|&id| (!self.get(id).has_worked, self.get(id).failed));
        due
    }

    pub(super) fn start(&mut self, id: PathId, role: Role) {
        self.update(id, |path| {
            if role == Role::Widening {
                return path.is_widened = true;
            }
            (path.attempt, path.is_hurried) = (Some(role), false);
            if path.health == Health::Idle {
                path.health = Health::Probing;
            }
        });
    }

    pub(super) fn finish(&mut self, id: PathId, role: Role) {
        self.update(id, |path| {
            if role == Role::Widening {
                return path.is_widened = false;
            }
            path.attempt = None;
            if path.health == Health::Probing {
                path.health = Health::Idle;
            }
        });
    }

    /// From now on work takes any live path, while a better one is being connected.
    pub(super) fn stop_waiting(&mut self) {
        self.expected = None;
    }

    /// The probe was answered. Returns whether the path had failed.
    pub(crate) fn prove(&mut self, id: PathId, latency: Duration) -> bool {
        self.update(id, |path| {
            (path.health, path.has_worked, path.latency) = (Health::Live, true, latency);
            path.failure.take().is_some()
        })
    }

    /// Makes every path that is down due, also on an idle link, and starts its back-off afresh.
    pub(crate) fn hurry(&mut self) {
        for path in self.paths.iter_mut().filter(|it| it.health == Health::Down) {
            (path.is_hurried, path.failures) = (true, 0);
        }
    }

    /// The connection ended through no fault of the path.
    pub(crate) fn interrupt(&mut self, id: PathId, carried: bool) {
        self.update(id, |path| {
            path.forgive_if(carried);
            if path.health == Health::Live {
                path.health = Health::Idle;
            }
        });
    }

    /// The handshake, the probe or a transfer failed. Returns whether the path had been live.
    pub(crate) fn fail(&mut self, id: PathId, carried: bool, why: Failure, now: Instant) -> bool {
        self.stop_waiting();
        self.update(id, |path| {
            path.forgive_if(carried);
            path.failure = Some(why);
            let was_live = path.health == Health::Live;
            if was_live && !path.was_fruitless {
                path.was_fruitless = !carried;
                path.health = Health::Broken;
            } else {
                path.failures = path.failures.saturating_add(1);
                path.is_hurried &= path.health == Health::Down;
                (path.health, path.failed) = (Health::Down, Some(now));
            }
            was_live
        })
    }

    /// If every path is down, the latest to fail, with the time and the reason.
    pub(crate) fn outage(&self) -> Option<(Instant, PathId, &Failure)> {
        let is_out = |path: &Path| path.health == Health::Down && path.failures >= self.tries;
        if !self.paths.iter().all(is_out) {
            return None;
        }
        let id = self.ids().max_by_key(|&id| self.get(id).failed)?;
        Some((self.get(id).failed?, id, self.get(id).failure.as_ref()?))
    }

    /// Forgets an outage that is too old to trust.
    pub(crate) fn reconsider(&mut self, now: Instant) {
        let outage = self.outage();
        if outage.is_some_and(|(since, ..)| now >= since + OUTAGE_TTL) {
            for id in self.ids() {
                // An attempt that is still running has its result to come: the peer may be frozen.
                if self.get(id).attempt.is_none() {
                    self.update(id, |path| path.health = Health::Idle);
                }
            }
        }
    }

    /// By rail: the remote NICs that work may count on.
    pub(crate) fn usable(&self) -> &[NicSet] {
        self.expected.as_ref().unwrap_or(&self.live)
    }

    pub(super) fn live(&self) -> &[NicSet] {
        &self.live
    }

    pub(crate) fn is_down(&self, id: PathId) -> bool {
        self.get(id).health == Health::Down
    }

    pub(super) fn has_failed(&self, id: PathId) -> bool {
        matches!(self.get(id).health, Health::Broken | Health::Down)
    }

    /// Whether the path has a connection, or soon can have, and nothing is known against it.
    pub(super) fn is_at_hand(&self, id: PathId) -> bool {
        self.get(id).attempt.is_some() && !self.has_failed(id)
    }

    pub(super) fn can_widen(&self, id: PathId) -> bool {
        self.get(id).health == Health::Live && !self.get(id).is_widened
    }

    pub(super) fn count(&self, health: Health) -> usize {
        self.paths.iter().filter(|it| it.health == health).count()
    }

    pub(super) fn has_worked(&self) -> bool {
        self.paths.iter().any(|path| path.has_worked)
    }

    pub(super) fn has_needed(&self) -> bool {
        self.paths.iter().any(|it| it.attempt == Some(Role::Needed))
    }

    pub(super) fn has_extras(&self) -> bool {
        (self.paths.iter())
            .any(|it| it.is_widened || it.attempt.is_some_and(|role| role != Role::Needed))
    }

    /// Whether the live paths share no NIC, other than an end's only one.
    pub(super) fn has_disjoint_live_paths(&self) -> bool {
        let live = || self.ids().filter(|&id| self.get(id).health == Health::Live);
        live().next().is_some_and(|first| {
            (self.live.len() == 1 || live().any(|id| id.local != first.local))
                && (self.remotes == 1 || live().any(|id| id.remote != first.remote))
        })
    }

    /// The state of each path, its latest failure, and its latency if it is live.
    pub(crate) fn statuses(&self) -> impl Iterator<Item = (PathId, PathStatus)> {
        self.ids().zip(&self.paths).map(|(id, path)| {
            let mut status = PathStatus::default();
            status.state = path.state();
            status.reason = path.failure.as_ref().map(Failure::to_string);
            status.latency = (status.state == PathState::Live).then_some(path.latency);
            (id, status)
        })
    }

    /// Applies `change`, and keeps the metrics and `live` in step with it.
    fn update<T>(&mut self, id: PathId, change: impl FnOnce(&mut Path) -> T) -> T {
        let path = &mut self.paths[id.local * self.remotes + id.remote];
        let result = change(path);
        let reason = path.failure.as_ref().map_or("", |why| why.kind.label());
        path.counted = Some(self.metrics[id.local].count_path(path.state().as_str(), reason));
        self.live[id.local].set(id.remote, path.health == Health::Live);
        result
    }

    fn get(&self, id: PathId) -> &Path {
        &self.paths[id.local * self.remotes + id.remote]
    }
}

impl Path {
    fn state(&self) -> PathState {
        match self.health {
            Health::Idle => PathState::Idle,
            Health::Probing | Health::Broken => PathState::Probing,
            Health::Live => PathState::Live,
            Health::Down => PathState::Down,
        }
    }

    fn is_free(&self) -> bool {
        self.health == Health::Idle && self.attempt.is_none()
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
        paths.finish(id, Role::Needed);
    }

    /// Fails `id` each time it comes due, and returns the waits in milliseconds.
    fn backoffs(paths: &mut Paths, id: PathId, mut now: Instant) -> Vec<u128> {
        let wait = |_| {
            fail(paths, id, false, now);
            let failed = now;
            while paths.due_retries(true, now) != [id] {
                now += Duration::from_millis(100);
            }
            (now - failed).as_millis()
        };
        (0..10).map(wait).collect()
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
        assert_eq!(paths.due_retries(false, now), [FIRST]);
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
        assert_eq!(paths.due_retries(false, later), []);
        paths.reconsider(later);
        assert_eq!(paths.outage(), None);
    }
}
