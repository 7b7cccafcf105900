//! Random calls and faults, judged only by what the master has told clients and donors.

use proptest::prelude::*;
use proptest::sample::Index;
use store_protocol::Sweep;

use super::disks::take_loads;
use super::events::{Router, with_events};
use super::repair::{take_fetches, tell_fetched};
use super::replicas::{clear, segment, task};
use super::*;
use crate::core::objects::{GroupId, TenantId};

const PAGES: u64 = 8;
const DONORS: [SessionId; 2] = [DONOR, OTHER_DONOR];

#[derive(Clone, Debug)]
enum Step {
    StartPut(Vec<[u8; 1]>, u64, u32, Option<Box<PutParams>>),
    Sweep(bool),
    EndPut(Index, Option<Index>),
    Revoke(Index),
    Lookup(Vec<[u8; 1]>),
    Release(Index),
    EndLoads(bool),
    Remove(Vec<[u8; 1]>, bool),
    Clear(Vec<[u8; 1]>, usize),
    /// Copies or moves each key to a donor.
    Tasks(Vec<[u8; 1]>, usize, bool),
    EndFetches(bool),
    Stall(usize),
    Thaw(usize),
    Rejoin(usize),
    Wait(u64),
    ReadChanges(usize),
}

/// Its groups are for three keys.
fn params() -> impl Strategy<Value = Box<PutParams>> {
    let groups = prop::option::of(prop::array::uniform3(prop::sample::select(&["", "p", "q"])));
    (any::<bool>(), 0..4, 0..3_000_000_u64, groups).prop_map(
        |(replace, pinning, micros, groups)| {
            Box::new(PutParams {
                replace,
                pinning,
                soft_pin_micros: Some(micros),
                groups: groups.map(|ids| ids.iter().collect()),
                ..PutParams::default()
            })
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let keys = || prop::collection::vec(prop::array::uniform1(0..12_u8), 1..4);
    prop_oneof![
        8 => (keys(), 1..3 * PAGE, 1..3_u32, prop::option::of(params()))
            .prop_map(|(keys, len, copies, params)| Step::StartPut(keys, len, copies, params)),
        1 => any::<bool>().prop_map(Step::Sweep),
        8 => (any::<Index>(), prop::option::weighted(0.2, any::<Index>()))
            .prop_map(|(put, failed)| Step::EndPut(put, failed)),
        1 => any::<Index>().prop_map(Step::Revoke),
        4 => keys().prop_map(Step::Lookup),
        2 => any::<Index>().prop_map(Step::Release),
        3 => prop::bool::weighted(0.8).prop_map(Step::EndLoads),
        3 => (keys(), any::<bool>()).prop_map(|(keys, force)| Step::Remove(keys, force)),
        2 => (keys(), 0..2_usize).prop_map(|(keys, donor)| Step::Clear(keys, donor)),
        6 => (keys(), 0..2_usize, any::<bool>())
            .prop_map(|(keys, to, is_move)| Step::Tasks(keys, to, is_move)),
        4 => prop::bool::weighted(0.8).prop_map(Step::EndFetches),
        1 => (0..2_usize).prop_map(Step::Stall),
        3 => (0..2_usize).prop_map(Step::Thaw),
        1 => (0..2_usize).prop_map(Step::Rejoin),
        2 => (1..2500_u64).prop_map(Step::Wait),
        6 => (1..4_usize).prop_map(Step::ReadChanges),
    ]
}

/// A copy that a writer was told of.
struct Granted {
    id: Id,
    token: Id,
    donor: usize,
    extents: Vec<Extent>,
}

struct World {
    rig: Rig,
    sessions: [SessionId; 2],
    disk_pages: [u64; 2],
    unannounced: Vec<CallId>,
    writing: Vec<(CallId, Vec<Id>)>,
    granted: Vec<Granted>,
    /// Each lookup, with the placements that it named and when it stops trusting them.
    reads: Vec<(CallId, Vec<(Id, Duration)>)>,
    /// One reads all the changes after each step, and the other a few now and then.
    prompt: Router,
    laggard: Router,
}

impl World {
    fn new(config: Config, disk_pages: [u64; 2]) -> Self {
        let mut world = Self {
            rig: Rig::without_donors(config),
            disk_pages,
            sessions: DONORS,
            unannounced: Vec::new(),
            writing: Vec::new(),
            granted: Vec::new(),
            reads: Vec::new(),
            prompt: Router::default(),
            laggard: Router::default(),
        };
        (0..DONORS.len()).for_each(|donor| world.rig.join(world.offer(donor)));
        world
    }

    fn take(&mut self, step: Step) {
        let rig = &mut self.rig;
        match step {
            Step::StartPut(keys, len, replicas, mut params) => {
                if let Some(ids) = params.as_mut().and_then(|it| it.groups.as_mut()) {
                    *ids = ids.iter().take(keys.len()).collect();
                }
                let start = PutStart {
                    replicas,
                    params,
                    ..put_of(&keys, len)
                };
                self.unannounced.push(rig.send_put(CLIENT, start));
            }
            Step::EndPut(which, failed) if !self.writing.is_empty() => {
                let (put, placements) = self.writing.swap_remove(which.index(self.writing.len()));
                rig.end_put(
                    put,
                    failed.map(|it| *it.get(&placements)).into_iter().collect(),
                );
            }
            Step::Revoke(which) if !self.writing.is_empty() => {
                rig.tell(Call::Release, which.get(&self.writing).0);
            }
            Step::Lookup(keys) => {
                let (located, guard) = rig.lookup(&keys);
                let placements = located.objects.iter().flat_map(|it| &it.placements);
                let trusted = placements.map(|placement| {
                    let micros = located.sites[placement.site as usize].guard_micros;
                    (placement.id, rig.now + Duration::from_micros(micros))
                });
                self.reads.push((guard, trusted.collect()));
            }
            Step::Release(which) if !self.reads.is_empty() => {
                let (guard, _) = self.reads.swap_remove(which.index(self.reads.len()));
                rig.tell(Call::Release, guard);
            }
            Step::EndLoads(have_landed) => {
                let loads = take_loads(rig);
                for session in self.sessions {
                    match have_landed {
                        true => tell_fetched(rig, session, loads.clone(), Vec::new()),
                        false => tell_fetched(rig, session, Vec::new(), loads.clone()),
                    }
                }
            }
            Step::Remove(keys, force) => _ = rig.remove(&keys, force),
            Step::Clear(keys, donor) => _ = rig.send(CLIENT, clear(&keys, DONORS[donor])),
            Step::Tasks(keys, to, is_move) => {
                let source = is_move.then_some(DONORS[1 - to]);
                for key in keys {
                    rig.send(CLIENT, task(&key, source, &[DONORS[to]]));
                }
            }
            Step::EndFetches(have_landed) => {
                for session in self.sessions {
                    let fetches = take_fetches(rig, session);
                    match have_landed {
                        true => tell_fetched(rig, session, fetches, Vec::new()),
                        false => tell_fetched(rig, session, Vec::new(), fetches),
                    }
                }
            }
            Step::Sweep(force) => {
                let sweep = Sweep {
                    remove: true,
                    force,
                    ..Sweep::default()
                };
                rig.send(CLIENT, Call::Sweep(sweep));
            }
            Step::Stall(donor) => _ = rig.stalled.insert(self.sessions[donor]),
            Step::Thaw(donor) => rig.thaw(self.sessions[donor]),
            Step::Rejoin(donor) => self.rejoin(donor),
            Step::Wait(millis) => {
                for _ in 0..millis.div_ceil(250) {
                    self.rig.wait(Duration::from_millis(250));
                    self.check_new_grants();
                }
            }
            Step::ReadChanges(limit) => _ = self.laggard.read(&rig.core, limit),
            _ => {}
        }
        self.check_new_grants();
        self.check_copies();
        self.prompt.catch_up(&self.rig.core);
    }

    fn check_copies(&self) {
        let index = &self.rig.core.catalog.index;
        for slot in index.slots(0, u32::MAX).0 {
            let replicas = &index[slot].replicas;
            let places = BTreeSet::from_iter(replicas.iter().map(|it| (it.donor, it.is_on_disk())));
            assert_eq!(places.len(), replicas.len(), "a donor has two copies");
        }
    }

    fn offer(&self, donor: usize) -> Join {
        Join {
            disk_bytes: self.disk_pages[donor] * PAGE,
            name: segment(DONORS[donor]),
            ..offer(DONORS[donor], PAGES * PAGE)
        }
    }

    fn rejoin(&mut self, donor: usize) {
        self.sessions[donor].0 += REDIAL;
        let join = Join {
            attempt: self.sessions[donor].0,
            seen_epoch: EPOCH,
            guarded_micros: 2_000_000,
            ..self.offer(donor)
        };
        self.rig.send(self.sessions[donor], Call::Join(join));
    }

    fn check_new_grants(&mut self) {
        for put in std::mem::take(&mut self.unannounced) {
            let located = match self.rig.answer(put) {
                Some(Reply::Located(located)) => located,
                Some(_) => continue,
                None => {
                    self.unannounced.push(put);
                    continue;
                }
            };
            let placements = located.objects.iter().flat_map(|it| &it.placements);
            for placement in placements.clone() {
                let site = &located.sites[placement.site as usize];
                let donor = usize::from(site.donor == OTHER_DONOR.0);
                let new = Granted {
                    id: placement.id,
                    token: located.token.unwrap(),
                    donor,
                    extents: placement.extents.to_vec(),
                };
                for old in self.granted.iter().filter(|old| old.overlaps(&new)) {
                    self.check_is_dead(old);
                }
                self.granted.push(new);
            }
            let ids: Vec<_> = placements.map(|it| it.id).collect();
            self.writing.extend((!ids.is_empty()).then_some((put, ids)));
        }
    }

    fn check_is_dead(&self, old: &Granted) {
        let mut trusted = self.reads.iter().flat_map(|(_, trusted)| trusted);
        let is_read = trusted.any(|&(id, until)| id == old.id && self.rig.now < until);
        assert!(!is_read, "{:?} was reused under a reader", old.id);

        let session = self.sessions[old.donor];
        let orders = || self.rig.obeyed.iter().map(|(_, orders)| orders);
        let is_committed = orders()
            .flat_map(|it| &it.commits)
            .any(|it| it.placement == old.id);
        let is_listed = self.rig.manifests[&DONORS[old.donor]].contains_key(&old.id);
        assert!(!is_listed, "{:?} was reused while in a manifest", old.id);
        if !is_committed {
            let is_fenced = self.rig.is_fenced(session, old.token);
            assert!(is_fenced, "{:?} was reused under a writer", old.id);
        }
    }
}

impl Granted {
    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Extent, b: &Extent| a.addr < b.addr + b.len && b.addr < a.addr + a.len;
        self.extents
            .iter()
            .any(|a| other.extents.iter().any(|b| meet(a, b)))
    }
}

proptest! {
    #[test]
    fn whatever_is_copied_and_moved_some_manifest_lists_each_object(
        steps in prop::collection::vec(step(), 0..100),
    ) {
        let config = Config { donor_timeout: Duration::from_secs(3600), ..no_lease() };
        let mut world = World::new(with_events(1000, config), [0, 0]);
        let keys = Vec::from_iter((0..12).map(|key| [key]));
        world.rig.store_as(put_of(&keys, PAGE / 16));
        for step in steps {
            if let Step::StartPut(..) | Step::Sweep(_) | Step::Remove(..) | Step::Clear(..) = step {
                continue;
            }
            world.take(step);
            let listed = world.rig.manifests.values().flat_map(|it| it.values());
            prop_assert_eq!(BTreeSet::from_iter(listed.map(|it| &it.key)).len(), keys.len());
        }
    }

    #[test]
    fn space_is_never_reused_too_early_and_never_lost(
        steps in prop::collection::vec(step(), 0..100),
        lease_millis in prop_oneof![Just(0), Just(1000)],
        evict_soft_pinned: bool,
        queue_capacity in prop_oneof![1..10_usize, Just(1000)],
        disk_pages in prop::array::uniform2(prop_oneof![Just(0), 1..2 * PAGES]),
    ) {
        let lease = Duration::from_millis(lease_millis);
        let config = Config { lease, evict_soft_pinned, ..Config::default() };
        let mut world = World::new(with_events(queue_capacity, config), disk_pages);
        steps.into_iter().for_each(|step| world.take(step));
        world.laggard.catch_up(&world.rig.core);

        world.rig.event(Event::Closed(CLIENT));
        (0..DONORS.len()).for_each(|donor| world.rejoin(donor));
        world.rig.remove(&(0..12).map(|key| [key]).collect::<Vec<_>>(), true);
        // Ends the fetches, which these donors never finish.
        (0..DONORS.len()).for_each(|donor| world.rejoin(donor));
        let mut rig = world.rig;
        rig.wait(Duration::from_secs(2));
        let usage = rig.core.usage();
        prop_assert_eq!((usage.objects, usage.used_bytes, usage.disk_used_bytes), (0, 0, 0));
        prop_assert_eq!(rig.core.catalog.index.slots(0, u32::MAX).0, []);
        prop_assert_eq!((rig.core.soft_pins(), rig.core.catalog.placed.len()), (0, 0));
        let groups = &rig.core.catalog.groups;
        let members = |name| groups.members(&GroupId::new(TenantId::default(), name));
        prop_assert!(members(b"p").is_empty() && members(b"q").is_empty());
        let account = &rig.core.catalog.tenants[TenantId::default()];
        prop_assert_eq!((account.keys, account.charged_bytes), (0, 0));
        for (_, donor) in rig.core.catalog.donors.iter() {
            prop_assert_eq!((donor.evictable_bytes, donor.kept_bytes), (0, 0));
            prop_assert_eq!((donor.kept_for_readers_bytes, donor.load_bytes), (0, 0));
            prop_assert_eq!(donor.disk.copies(), 0);
        }
    }
}
