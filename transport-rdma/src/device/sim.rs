//! A fabric in memory: it moves real bytes, checks what a NIC checks, and has paths that fail.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    ops::Range,
    ptr, slice,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use transport_core::{Operation, Region};

use super::{
    Completion, CompletionError, CompletionQueue, Device, Keys, Limits, Loss, MemoryRegion, Port,
    QueuePair, Route, WorkRequest,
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
        Arc::new(SimDevice {
            fabric: self.clone(),
            index: world.devices.len() - 1,
            name: name.to_owned(),
            mtu,
            resets: 0,
        })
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

    /// Carries out one request. `None` means that no answer will come.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    unsafe fn execute(
        &mut self,
        number: u32,
        request: &WorkRequest,
    ) -> Option<Result<(), CompletionError>> {
        let end = self.queue_pairs[&number];
        let (local, len) = (at(request.local_addr), request.len as usize);
        let source = self.covering(
            end.device,
            request.local_key,
            request.local_addr,
            request.len,
        );
        let is_valid = len == 0 || source.is_some() || end.state == State::Broken;
        assert!(is_valid, "a bad local key: {request:?}");

        let condition = self.condition(&end);
        if end.state == State::Broken {
            return Some(Err(CompletionError::Flushed));
        }
        if end.state == State::Stuck || condition == Condition::Silent {
            if request.operation == Operation::Write && len > 0 {
                // SAFETY: the range is registered, and the caller has left it to us.
                let bytes = unsafe { slice::from_raw_parts(local, len) }.to_vec();
                (self.lingering).push((end.route.peer_queue_pair, *request, bytes));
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
        if len > 0 && !self.offers(peer.device, request) {
            self.enter(number, State::Broken);
            self.enter(end.route.peer_queue_pair, State::Broken);
            return Some(Err(CompletionError::Refused));
        }
        let (from, to) = match request.operation {
            Operation::Read => (at(request.remote_addr), local),
            Operation::Write => (local, at(request.remote_addr)),
        };
        // SAFETY: both ranges are empty or in regions, which the lock keeps registered.
        unsafe { ptr::copy(from, to, len) };
        *self.carried.entry(end.device).or_default() += len as u64;
        Some(Ok(()))
    }

    fn enter(&mut self, number: u32, state: State) {
        self.queue_pairs.get_mut(&number).unwrap().state = state;
    }
}

fn at(addr: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(addr as usize)
}

#[derive(Clone, Debug)]
struct SimDevice {
    fabric: Fabric,
    index: usize,
    name: String,
    mtu: u32,
    /// The device's count when it was opened.
    resets: u32,
}

impl SimDevice {
    fn check_present(&self, world: &World) -> io::Result<()> {
        match world.resets(self.index) == self.resets && !world.unplugged.contains(&self.index) {
            true => Ok(()),
            false => Err(io::Error::other("no such device")),
        }
    }

    fn reopen(&self) -> io::Result<Arc<dyn Device>> {
        let world = self.fabric.0.lock();
        let device = Self {
            resets: world.resets(self.index),
            ..self.clone()
        };
        device.check_present(&world)?;
        Ok(Arc::new(device))
    }
}

impl Device for SimDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        soft::LIMITS
    }

    fn port(&self) -> io::Result<Port> {
        match self.fabric.0.lock().down_ports.contains(&self.index) {
            true => Err(io::Error::other("port 1 is not active")),
            false => Ok(soft::port(self.index, self.mtu)),
        }
    }

    fn pkey(&self, index: u16) -> Option<u16> {
        Some(self.fabric.0.lock().pkey(self.index, index)?.value)
    }

    fn loss(&self) -> Option<Loss> {
        self.check_present(&self.fabric.0.lock()).err()?;
        let device = self.clone();
        Some(Loss {
            reason: "the device has left the system",
            reopen: Arc::new(move || device.reopen()),
        })
    }

    fn has_port_changed(&self) -> bool {
        self.fabric.0.lock().events.remove(&self.index)
    }

    fn register(
        &self,
        region: &Region,
        range: Range<u64>,
        _: Option<super::DmaBufAt<'_>>,
    ) -> io::Result<Box<dyn MemoryRegion>> {
        let mut world = self.fabric.0.lock();
        self.check_present(&world)?;
        if world.max_regions == Some(world.regions.len()) {
            world.refused_regions += 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let key = world.next_number();
        let registered = Registered {
            device: self.index,
            range,
            region: region.clone(),
        };
        world.regions.insert(key, registered);
        Ok(Box::new(SimRegion(self.fabric.clone(), key)))
    }

    fn create_completion_queue(&self, depth: usize) -> io::Result<Arc<dyn CompletionQueue>> {
        let device = self.clone();
        let factory = move |queue| {
            Box::new(SimQueuePair {
                number: device.fabric.0.lock().next_queue_pair_number(),
                device: device.clone(),
                queue,
                unanswered: Vec::new(),
            }) as _
        };
        Ok(SoftQueue::create(depth, Box::new(factory)))
    }
}

#[derive(Debug)]
struct SimRegion(Fabric, u32);

impl MemoryRegion for SimRegion {
    fn keys(&self) -> Keys {
        Keys {
            local: self.1,
            remote: self.1,
        }
    }
}

impl Drop for SimRegion {
    fn drop(&mut self) {
        self.0.0.lock().regions.remove(&self.1);
    }
}

#[derive(Debug)]
struct SimQueuePair {
    device: SimDevice,
    number: u32,
    queue: Arc<SoftQueue>,
    unanswered: Vec<u64>,
}

impl QueuePair for SimQueuePair {
    fn number(&self) -> u32 {
        self.number
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        assert!(route.mtu <= self.device.mtu);
        let end = End {
            device: self.device.index,
            route: *route,
            state: State::Ready,
        };
        let mut world = self.device.fabric.0.lock();
        self.device.check_present(&world)?;
        world.queue_pairs.insert(self.number, end);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        (self.device.fabric.0.lock()).enter(self.number, State::Broken);
        for id in self.unanswered.drain(..) {
            let result = Err(CompletionError::Flushed);
            self.queue.push(Completion { id, result });
        }
        Ok(())
    }

    unsafe fn post(&mut self, first_id: u64, chain: &[WorkRequest]) -> io::Result<()> {
        self.device.fabric.take_step(self.device.index);
        let mut world = self.device.fabric.0.lock();
        for (request, id) in chain.iter().zip(first_id..) {
            let is_last = id + 1 == first_id + chain.len() as u64;
            // SAFETY: the contract is the same.
            match unsafe { world.execute(self.number, request) } {
                None => self.unanswered.push(id),
                Some(Ok(())) if !is_last => {}
                Some(result) => self.queue.push(Completion { id, result }),
            }
        }
        if let Condition::Slow(delay) = world.condition(&world.queue_pairs[&self.number]) {
            drop(world);
            thread::sleep(delay);
        }
        Ok(())
    }
}

impl Drop for SimQueuePair {
    fn drop(&mut self) {
        let mut world = self.device.fabric.0.lock();
        world.queue_pairs.remove(&self.number);
        if let Some(free) = &mut world.free_numbers {
            free.insert(self.number);
        }
    }
}
