//! A fabric in memory: it moves real bytes, checks what a NIC checks, and has paths that fail.

mod device;

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    ptr, slice,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use transport_core::{Operation, Region};

use self::device::SimDevice;
use super::{
    Completion, CompletionError, Device, Route, WorkRequest,
    soft::{self, SoftQueue},
};
use crate::pkey::Pkey;

#[derive(Clone, Debug, Default)]
pub(crate) struct Fabric(Arc<Mutex<World>>);

/// What the path between two devices does, in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Condition {
    #[default]
    Up,
    /// Each chain takes this long.
    Slow(Duration),
    /// Requests fail as unanswered.
    Cut,
    /// Requests never complete, and writes linger in the network.
    Silent,
}

#[derive(Debug, Default)]
struct World {
    devices: Vec<String>,
    /// Keys and queue pair numbers.
    last_number: u32,
    regions: HashMap<u32, Registered>,
    queue_pairs: HashMap<u32, End>,
    conditions: HashMap<[usize; 2], Condition>,
    down_ports: BTreeSet<usize>,
    /// The P_Key tables that have more than the default partition.
    pkeys: HashMap<usize, Vec<u16>>,
    /// The devices that are out of the system.
    unplugged: BTreeSet<usize>,
    /// How often each device has been out of it.
    resets: HashMap<usize, u32>,
    /// The chains that each has posted, for devices that are equally fast.
    in_step: HashMap<usize, u64>,
    /// The devices that have a port event to report.
    events: BTreeSet<usize>,
    /// Bytes, by the device that posted them.
    carried: HashMap<usize, u64>,
    /// Each with the queue pair that it is bound for.
    lingering: Vec<(u32, WorkRequest, Vec<u8>)>,
    max_regions: Option<usize>,
    refused_regions: usize,
    /// The numbers of destroyed queue pairs, if they are given out again.
    free_numbers: Option<BTreeSet<u32>>,
    /// While the fabric is paused, the chains that wait for it, in order.
    held: Option<Vec<Chain>>,
    /// By queue pair, the requests that only a flush will complete.
    unanswered: HashMap<u32, Vec<u64>>,
    /// By device.
    censuses: HashMap<usize, Census>,
}

/// A device's queue pairs, and what they have done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Census {
    pub created: usize,
    present: usize,
    /// The most at one time.
    pub most: usize,
    /// Those that moved bytes.
    pub work_requests: usize,
}

#[derive(Debug)]
struct Chain {
    queue_pair: u32,
    queue: Arc<SoftQueue>,
    first_id: u64,
    requests: Vec<WorkRequest>,
}

#[derive(Debug)]
struct Registered {
    device: usize,
    range: Range<u64>,
    region: Region,
}

#[derive(Clone, Copy, Debug)]
struct End {
    device: usize,
    route: Route,
    state: State,
    has_carried: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Ready,
    Stuck,
    Broken,
}

impl Fabric {
    pub(crate) fn add_device(&self, name: &str, mtu: u32) -> Arc<dyn Device> {
        let mut world = self.0.lock();
        world.devices.push(name.to_owned());
        Arc::new(SimDevice::new(
            self.clone(),
            world.devices.len() - 1,
            name,
            mtu,
        ))
    }

    pub(crate) fn set(&self, a: &str, b: &str, condition: Condition) {
        let mut world = self.0.lock();
        let (a, b) = (world.index(a), world.index(b));
        (world.conditions).extend([([a, b], condition), ([b, a], condition)]);
    }

    pub(crate) fn set_port(&self, device: &str, is_up: bool) {
        let mut world = self.0.lock();
        let index = world.index(device);
        world.events.insert(index);
        match is_up {
            true => world.down_ports.remove(&index),
            false => world.down_ports.insert(index),
        };
    }

    pub(crate) fn set_pkeys(&self, device: &str, table: &[u16]) {
        let mut world = self.0.lock();
        let index = world.index(device);
        world.events.insert(index);
        world.pkeys.insert(index, table.to_vec());
    }

    /// Takes a device out of the system, which breaks its queue pairs and voids its keys.
    pub(crate) fn unplug(&self, device: &str) {
        let mut world = self.0.lock();
        let index = world.index(device);
        world.unplugged.insert(index);
        *world.resets.entry(index).or_default() += 1;
        let ends = world.queue_pairs.values_mut();
        (ends.filter(|end| end.device == index)).for_each(|end| end.state = State::Broken);
        world.regions.retain(|_, region| region.device != index);
    }

    /// Lets a device be opened again.
    pub(crate) fn plug_in(&self, device: &str) {
        let mut world = self.0.lock();
        let index = world.index(device);
        world.unplugged.remove(&index);
    }

    /// Makes `devices` equally fast, however their threads are scheduled: one that is ahead of
    /// another by a chain waits for it, though not for ever, as that one may have no work.
    pub(crate) fn keep_in_step(&self, devices: &[String]) {
        let mut world = self.0.lock();
        world.in_step = devices.iter().map(|name| (world.index(name), 0)).collect();
    }

    fn take_step(&self, device: usize) {
        for _ in 0..200 {
            let mut world = self.0.lock();
            let slowest = world.in_step.values().min().copied();
            match world.in_step.get_mut(&device) {
                Some(steps) if Some(*steps) == slowest => return *steps += 1,
                Some(_) => drop(world),
                None => return,
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn carried(&self, device: &str) -> u64 {
        let world = self.0.lock();
        *world.carried.get(&world.index(device)).unwrap_or(&0)
    }

    pub(crate) fn census(&self, device: &str) -> Census {
        let world = self.0.lock();
        (world.censuses.get(&world.index(device)).copied()).unwrap_or_default()
    }

    /// How many of the queue pairs that there are have moved bytes.
    pub(crate) fn carrying_queue_pairs(&self) -> usize {
        let world = self.0.lock();
        let ends = world.queue_pairs.values();
        ends.filter(|end| end.has_carried).count()
    }

    /// Holds up everything that is posted, and loses nothing, as flow control does.
    pub(crate) fn pause(&self) {
        self.0.lock().held.get_or_insert_default();
    }

    pub(crate) fn resume(&self) {
        let mut world = self.0.lock();
        for chain in world.held.take().into_iter().flatten() {
            // SAFETY: it has not completed, and dropping its queue pair would have taken it out.
            unsafe { world.carry(&chain) };
        }
    }

    pub(crate) fn regions(&self) -> usize {
        self.0.lock().regions.len()
    }

    /// Makes registration fail once there are `count` regions.
    pub(crate) fn limit_regions(&self, count: usize) {
        self.0.lock().max_regions = Some(count);
    }

    pub(crate) fn refused_regions(&self) -> usize {
        self.0.lock().refused_regions
    }

    /// Gives each new queue pair the lowest number that is free.
    pub(crate) fn reuse_queue_pair_numbers(&self) {
        self.0.lock().free_numbers = Some(BTreeSet::new());
    }

    pub(crate) fn lingering_writes(&self) -> usize {
        self.0.lock().lingering.len()
    }

    /// Lets the writes that linger arrive, and returns how many were taken.
    pub(crate) fn deliver_lingering_writes(&self) -> usize {
        let world = &mut *self.0.lock();
        let mut landed = 0;
        for (number, request, bytes) in std::mem::take(&mut world.lingering) {
            let end = world.queue_pairs.get(&number);
            if end.is_some_and(|end| world.offers(end.device, &request)) {
                // SAFETY: the range is in a region, which the lock keeps registered.
                unsafe { ptr::copy(bytes.as_ptr(), at(request.remote_addr), bytes.len()) };
                landed += 1;
            }
        }
        landed
    }
}

impl World {
    fn index(&self, device: &str) -> usize {
        self.devices.iter().position(|d| d == device).unwrap()
    }

    fn resets(&self, device: usize) -> u32 {
        self.resets.get(&device).copied().unwrap_or(0)
    }

    fn pkey(&self, device: usize, index: u16) -> Option<Pkey> {
        let table = self.pkeys.get(&device);
        let table = table.map_or(&[Pkey::DEFAULT.value][..], Vec::as_slice);
        let value = *table.get(usize::from(index))?;
        Some(Pkey { index, value })
    }

    fn share_a_partition(&self, ends: [&End; 2]) -> bool {
        let [a, b] = ends.map(|end| self.pkey(end.device, end.route.pkey_index));
        a.zip(b).is_some_and(|(a, b)| {
            a.partition() == b.partition() && (a.is_full_member() || b.is_full_member())
        })
    }

    fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn next_queue_pair_number(&mut self) -> u32 {
        let free = self.free_numbers.as_mut().and_then(BTreeSet::pop_first);
        free.unwrap_or_else(|| self.next_number())
    }

    fn condition(&self, end: &End) -> Condition {
        let peer = (0..self.devices.len()).find(|&index| soft::gid(index) == end.route.peer_gid);
        let is_up = |device: &usize| !self.down_ports.contains(device);
        let peer = peer.filter(|peer| is_up(peer) && is_up(&end.device));
        peer.map_or(Condition::Cut, |peer| {
            let condition = self.conditions.get(&[end.device, peer]);
            condition.copied().unwrap_or_default()
        })
    }

    fn covering(&self, device: usize, key: u32, addr: u64, len: u32) -> Option<&Region> {
        let held = self.regions.get(&key)?;
        let fits = held.range.start <= addr && addr.checked_add(len.into())? <= held.range.end;
        (held.device == device && fits).then_some(&held.region)
    }

    fn offers(&self, device: usize, request: &WorkRequest) -> bool {
        self.covering(device, request.remote_key, request.remote_addr, request.len)
            .is_some_and(|region| region.access().allows(request.operation))
    }

    /// The other end, if it has agreed to the same connection.
    fn peer_of(&self, number: u32, route: &Route) -> Option<End> {
        let peer = *self.queue_pairs.get(&route.peer_queue_pair)?;
        let theirs = peer.route;
        let agrees = (
            theirs.peer_queue_pair,
            theirs.peer_psn,
            theirs.psn,
            theirs.mtu,
        ) == (number, route.psn, route.peer_psn, route.mtu);
        (agrees && peer.state != State::Broken).then_some(peer)
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    unsafe fn carry(&mut self, chain: &Chain) {
        let (number, mut next_id) = (chain.queue_pair, chain.first_id);
        for ranges in chain.requests.chunk_by(|_, next| next.continues) {
            next_id += ranges.len() as u64;
            let is_last = next_id == chain.first_id + chain.requests.len() as u64;
            let id = next_id - 1;
            // SAFETY: the contract is the same.
            match unsafe { self.execute(number, ranges) } {
                None => self.unanswered.entry(number).or_default().push(id),
                Some(Ok(())) if !is_last => {}
                Some(result) => chain.queue.push(Completion { id, result }),
            }
        }
    }

    /// Takes out what the pause holds of one queue pair.
    fn recall(&mut self, number: u32) -> Vec<Chain> {
        let held = self.held.iter_mut();
        (held.flat_map(|held| held.extract_if(.., |chain| chain.queue_pair == number))).collect()
    }

    /// Carries out one request, which is all of `ranges`. `None` means that no answer will come.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    unsafe fn execute(
        &mut self,
        number: u32,
        ranges: &[WorkRequest],
    ) -> Option<Result<(), CompletionError>> {
        let end = self.queue_pairs[&number];
        let mut whole = WorkRequest {
            len: 0,
            ..ranges[0]
        };
        assert!(ranges.len() <= super::MAX_GATHER);
        for range in ranges {
            let source = self.covering(end.device, range.local_key, range.local_addr, range.len);
            let is_valid = range.len == 0 || source.is_some() || end.state == State::Broken;
            assert!(is_valid, "a bad local key: {range:?}");
            assert_eq!(
                (range.operation, range.remote_key, range.remote_addr),
                (
                    whole.operation,
                    whole.remote_key,
                    whole.remote_addr + u64::from(whole.len)
                ),
            );
            whole.len += range.len;
        }

        let condition = self.condition(&end);
        if end.state == State::Broken {
            return Some(Err(CompletionError::Flushed));
        }
        if end.state == State::Stuck || condition == Condition::Silent {
            for range in ranges
                .iter()
                .filter(|it| it.operation == Operation::Write && it.len > 0)
            {
                // SAFETY: the range is registered, and the caller has left it to us.
                let bytes =
                    unsafe { slice::from_raw_parts(at(range.local_addr), range.len as usize) };
                (self.lingering).push((end.route.peer_queue_pair, *range, bytes.to_vec()));
            }
            self.enter(number, State::Stuck);
            return None;
        }
        let peer = self.peer_of(number, &end.route);
        let peer = peer.filter(|peer| self.share_a_partition([&end, peer]));
        let Some(peer) = peer.filter(|_| condition != Condition::Cut) else {
            self.enter(number, State::Broken);
            return Some(Err(CompletionError::NoAnswer));
        };
        if whole.len > 0 && !self.offers(peer.device, &whole) {
            self.enter(number, State::Broken);
            self.enter(end.route.peer_queue_pair, State::Broken);
            return Some(Err(CompletionError::Refused));
        }
        for range in ranges.iter().filter(|range| range.len > 0) {
            let (from, to) = match range.operation {
                Operation::Read => (range.remote_addr, range.local_addr),
                Operation::Write => (range.local_addr, range.remote_addr),
            };
            // SAFETY: both ranges are in regions, which the lock keeps registered.
            unsafe { ptr::copy(at(from), at(to), range.len as usize) };
        }
        if whole.len > 0 {
            *self.carried.entry(end.device).or_default() += u64::from(whole.len);
            self.censuses.entry(end.device).or_default().work_requests += 1;
            self.queue_pairs.get_mut(&number).unwrap().has_carried = true;
        }
        Some(Ok(()))
    }

    fn enter(&mut self, number: u32, state: State) {
        self.queue_pairs.get_mut(&number).unwrap().state = state;
    }
}

fn at(addr: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(addr as usize)
}
