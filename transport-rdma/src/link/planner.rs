//! Which paths a link connects, and when.
//!
//! With eight NICs at each end a link has 64 paths, and a node may have thousands of links. So a
//! link connects one path for each kind of work, and more only while it has a use for them.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    class::Match,
    paths::{Health, Paths},
};
use crate::{
    RdmaConfig,
    lane::Role,
    nic_set::{Affinity, PathId},
    silence::{Stall, Timeouts},
};

/// Work gets a path for each such part of a window that it has unfinished.
const PATHS_PER_WINDOW: u64 = 8;
/// A path is busy once it has carried this many windows within a period.
const BUSY_WINDOWS: u64 = 32;
const BUSY_PERIOD: Duration = Duration::from_secs(1);
/// How long a link asks for no extra connection after one came to nothing.
const EXTRA_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Planner {
    window_bytes: u64,
    idle_timeout: Duration,
    timeouts: Timeouts,
    may_widen: bool,
    /// Every path is to be connected.
    pub is_surveying: bool,
    /// The start of the latest stall, and the paths that have been tried because of it.
    scouted: (Instant, usize),
    period_began: Instant,
    /// By path: what it had carried by then.
    period_marks: Vec<u64>,
    no_extras_until: Instant,
    /// When the extra connections are closed, if there are any.
    shed_at: Option<Instant>,
}

/// What a link has seen since it last planned.
pub(super) struct Situation<'a> {
    pub in_use: bool,
    /// Each kind of work, with the most bytes that were unfinished.
    pub loads: &'a [(Affinity, u64)],
    pub stall: Option<Stall>,
    /// The bytes that a path has ever carried.
    pub carried: &'a dyn Fn(PathId) -> u64,
    pub now: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Each is in its attempt until [`Paths::finish`].
    pub connect: Vec<(PathId, Role)>,
    /// Whether to close the extra connections.
    pub shed: bool,
    /// When to plan again, even if the link is idle.
    pub again_at: Option<Instant>,
}

/// A plan in the making.
struct Round<'a> {
    paths: &'a mut Paths,
    connect: Vec<(PathId, Role)>,
    may_add_extras: bool,
    /// The link has a use for its extra connections.
    is_busy: bool,
}

impl Planner {
    pub(super) fn new(config: &RdmaConfig, paths: &Paths, may_widen: bool, now: Instant) -> Self {
        Self {
            window_bytes: config.window_bytes as u64,
            idle_timeout: config.idle_timeout,
            timeouts: Timeouts::new(config),
            may_widen: may_widen && config.queue_pairs_per_path > 1,
            is_surveying: false,
            scouted: (now, 0),
            period_began: now,
            period_marks: paths.ids().map(|_| 0).collect(),
            no_extras_until: now,
            shed_at: None,
        }
    }

    pub(super) fn plan(&mut self, paths: &mut Paths, situation: &Situation<'_>) -> Plan {
        let &Situation { in_use, now, .. } = situation;
        let is_desperate = self.is_desperate(situation.stall);
        let mut round = Round {
            paths,
            connect: Vec::new(),
            may_add_extras: now >= self.no_extras_until || is_desperate,
            is_busy: false,
        };
        let path_bytes = self.window_bytes.div_ceil(PATHS_PER_WINDOW);
        for &(affinity, bytes) in situation.loads {
            round.serve(affinity, bytes.div_ceil(path_bytes));
        }
        round.retry(in_use, now);
        if mem::take(&mut self.is_surveying) || (in_use && is_desperate) {
            round.scout(usize::MAX);
        } else if in_use {
            self.look_for_life(&mut round, situation.stall);
        }
        self.widen(&mut round, situation);

        let shed = !round.is_busy && self.shed_at.is_some_and(|at| now >= at);
        let standing = self.shed_at.filter(|_| !round.is_busy && !shed);
        self.shed_at = standing.or(now.checked_add(self.idle_timeout));
        self.shed_at = self.shed_at.filter(|_| round.paths.has_extras());
        Plan {
            connect: round.connect,
            shed,
            again_at: self.shed_at,
        }
    }

    /// An extra connection was declined, or a widening has ended.
    pub(super) fn back_off(&mut self, now: Instant) {
        self.no_extras_until = now + EXTRA_BACKOFF;
    }

    /// Whether the link has been silent for too long to be paused, so every path needs a verdict.
    pub(super) fn is_desperate(&self, stall: Option<Stall>) -> bool {
        stall.is_some_and(|stall| stall.length >= self.timeouts.limit)
    }

    /// Tries further paths while none answers.
    fn look_for_life(&mut self, round: &mut Round<'_>, stall: Option<Stall>) {
        // As many at once as have failed, since a failure can be slow to come.
        if round.paths.count(Health::Live) == 0 {
            let probing = round.paths.count(Health::Probing);
            round.scout(round.paths.count(Health::Down).saturating_sub(probing));
        }
        let Some(Stall { since, length }) = stall else {
            return;
        };
        let wanted = match round.paths.has_worked() {
            // One way round either NIC tells a dead path from a pause.
            true => usize::from(!round.paths.has_disjoint_live_paths()),
            // More likely no cable joins the NICs that have been tried.
            false => (2.0 * length.div_duration_f64(self.timeouts.doubt) - 1.0) as usize,
        };
        if self.scouted.0 != since {
            self.scouted = (since, 0);
        }
        self.scouted.1 += round.scout(wanted.saturating_sub(self.scouted.1));
    }

    fn widen(&mut self, round: &mut Round<'_>, situation: &Situation<'_>) {
        let is_over = situation.now - self.period_began >= BUSY_PERIOD;
        if is_over {
            self.period_began = situation.now;
        }
        for (id, mark) in round.paths.ids().zip(&mut self.period_marks) {
            let carried = (situation.carried)(id);
            if carried - *mark >= BUSY_WINDOWS * self.window_bytes {
                round.is_busy = true;
                if self.may_widen && round.paths.can_widen(id) {
                    round.start(id, Role::Widening);
                }
            }
            if is_over {
                *mark = carried;
            }
        }
    }
}

impl Round<'_> {
    /// Gives work up to `wanted` of its best paths, as long as each brings in another NIC.
    fn serve(&mut self, affinity: Affinity, wanted: u64) {
        let suits = |rank: Match, id: PathId| rank.remotes(affinity, id.local).contains(id.remote);
        let has_path = |&rank: &Match| {
            (self.paths.ids()).any(|id| suits(rank, id) && !self.paths.has_failed(id))
        };
        let Some(rank) = Match::ALL.into_iter().find(has_path) else {
            return;
        };
        self.is_busy |= wanted > 1;
        let is_taken = |&id: &PathId| suits(rank, id) && self.paths.is_at_hand(id);
        let mut taken: Vec<_> = self.paths.ids().filter(is_taken).collect();
        while (taken.len() as u64) < wanted {
            let brings_nic = |id: PathId| {
                taken.iter().all(|it| it.local != id.local)
                    || taken.iter().all(|it| it.remote != id.remote)
            };
            let role = match taken.is_empty() {
                true => Role::Needed,
                false => Role::Spare,
            };
            match self.paths.choose(|id| suits(rank, id) && brings_nic(id)) {
                Some(id) if self.start(id, role) => taken.push(id),
                _ => return,
            }
        }
    }

    fn retry(&mut self, in_use: bool, now: Instant) {
        for id in self.paths.due_retries(in_use, now) {
            match self.paths.has_needed() {
                true => self.start(id, Role::Spare),
                false => self.start(id, Role::Needed),
            };
        }
    }

    /// Connects up to `count` more paths, whatever work prefers, and returns how many.
    fn scout(&mut self, count: usize) -> usize {
        let mut started = 0;
        while started < count
            && let Some(id) = self.paths.choose(|_| true)
            && self.start(id, Role::Scout)
        {
            self.paths.stop_waiting();
            started += 1;
        }
        started
    }

    fn start(&mut self, id: PathId, role: Role) -> bool {
        let may = role == Role::Needed || self.may_add_extras;
        if may {
            self.paths.start(id, role);
            self.connect.push((id, role));
        }
        may
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use te_metrics::rdma::NicMetrics;

    use super::*;
    use crate::{failure::FailureKind, nic_set::NicSet};

    const ANY: Affinity = Affinity {
        local: NicSet::ALL,
        remote: NicSet::ALL,
    };
    const SECOND: Duration = Duration::from_secs(1);

    /// Between two nodes with eight NICs each.
    struct Link {
        planner: Planner,
        paths: Paths,
        stall: Option<Stall>,
        carried: u64,
        now: Instant,
    }

    impl Link {
        fn new() -> Self {
            let (paths, now) = (
                Paths::new(vec![NicMetrics::new("nic"); 8], 8, 0),
                Instant::now(),
            );
            Self {
                planner: Planner::new(&RdmaConfig::default(), &paths, true, now),
                paths,
                stall: None,
                carried: 0,
                now,
            }
        }

        fn plan(&mut self, affinity: Affinity, bytes: u64) -> Plan {
            let situation = Situation {
                in_use: true,
                loads: &[(affinity, bytes)],
                stall: self.stall,
                carried: &|_| self.carried,
                now: self.now,
            };
            self.planner.plan(&mut self.paths, &situation)
        }

        /// Plans, and has the new paths answer.
        fn connect(&mut self, affinity: Affinity, bytes: u64) -> Vec<(PathId, Role)> {
            let connect = self.plan(affinity, bytes).connect;
            (connect.iter()).for_each(|&(id, _)| _ = self.paths.prove(id, Duration::ZERO));
            connect
        }

        fn stall_for(&mut self, length: Duration) {
            let since = self.now + Duration::from_nanos(1);
            self.stall = Some(Stall { since, length });
        }
    }

    #[test]
    fn light_work_gets_one_path_and_heavy_work_one_for_each_rail() {
        let mut link = Link::new();
        let mut all = link.connect(ANY, 4096);
        assert!(matches!(all[..], [(_, Role::Needed)]));
        assert_eq!(link.connect(ANY, 4096), []);
        all.extend(link.connect(ANY, 1 << 30));
        assert_eq!(all.len(), 8);
        assert!(all.iter().all(|(id, _)| id.local == id.remote));
        assert!(all[1..].iter().all(|&(_, role)| role == Role::Spare));
    }

    #[test]
    fn links_spread_over_the_preferred_nics_and_take_no_others() {
        let affinity = Affinity {
            local: NicSet::from_iter([1]),
            remote: (4..8).collect(),
        };
        let first = |_| Link::new().connect(affinity, 1)[0].0;
        let firsts = (0..100).map(first).map(|id| (id.local, id.remote));
        assert_eq!(
            BTreeSet::from_iter(firsts),
            [(1, 4), (1, 5), (1, 6), (1, 7)].into()
        );
        assert_eq!(Link::new().connect(affinity, 1 << 30).len(), 4);
    }

    #[test]
    fn a_stall_has_one_path_tried_on_other_nics_and_at_its_limit_all() {
        let mut link = Link::new();
        let (first, _) = link.connect(ANY, 1)[0];
        link.stall_for(SECOND / 4);
        let [(scout, Role::Scout)] = link.plan(ANY, 1).connect[..] else {
            panic!("no scout");
        };
        assert!(scout.local != first.local && scout.remote != first.remote);
        link.stall_for(6 * SECOND);
        assert_eq!(link.plan(ANY, 1).connect, []);
        link.stall_for(7 * SECOND);
        assert_eq!(link.plan(ANY, 1).connect.len(), 62);
    }

    #[test]
    fn failures_have_every_path_tried_in_a_few_rounds() {
        let mut link = Link::new();
        for _ in 0..7 {
            for (id, role) in link.plan(ANY, 1).connect {
                (link.paths).fail(id, false, FailureKind::Handshake.because("no"), link.now);
                link.paths.finish(id, role);
            }
        }
        assert!(link.paths.outage().is_some());
    }

    #[test]
    fn a_busy_path_is_widened_once_and_light_work_keeps_no_extras() {
        let mut link = Link::new();
        let (path, _) = link.connect(ANY, 1)[0];
        link.carried = 63 << 20;
        assert_eq!(link.plan(ANY, 1).connect, []);
        link.carried = 64 << 20;
        assert_eq!(link.plan(ANY, 1).connect, [(path, Role::Widening)]);
        link.now += SECOND;
        assert_eq!(link.plan(ANY, 1).connect, []);

        link.now += 29 * SECOND;
        assert!(!link.plan(ANY, 1).shed);
        link.now += SECOND;
        assert!(link.plan(ANY, 1).shed);
    }
}
