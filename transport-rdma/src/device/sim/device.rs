//! A NIC on the simulated fabric, as the transport sees one.

use std::{io, ops::Range, sync::Arc, thread};

use transport_core::Region;

use super::{Chain, Condition, End, Fabric, Registered, State, World};
use crate::device::{
    Completion, CompletionError, CompletionQueue, Device, DmaBufAt, Keys, Limits, Loss,
    MemoryRegion, Port, QueuePair, Route, WorkRequest,
    soft::{self, SoftQueue},
};

#[derive(Clone, Debug)]
pub(super) struct SimDevice {
    fabric: Fabric,
    index: usize,
    name: String,
    mtu: u32,
    /// The device's count when it was opened.
    resets: u32,
}

impl SimDevice {
    pub(super) fn new(fabric: Fabric, index: usize, name: &str, mtu: u32) -> Self {
        Self {
            fabric,
            index,
            name: name.to_owned(),
            mtu,
            resets: 0,
        }
    }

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
        _: Option<DmaBufAt<'_>>,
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
            let mut world = device.fabric.0.lock();
            let census = world.censuses.entry(device.index).or_default();
            (census.created, census.present) = (census.created + 1, census.present + 1);
            census.most = census.most.max(census.present);
            Box::new(SimQueuePair {
                number: world.next_queue_pair_number(),
                device: device.clone(),
                queue,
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
            has_carried: false,
        };
        let mut world = self.device.fabric.0.lock();
        self.device.check_present(&world)?;
        world.queue_pairs.insert(self.number, end);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut world = self.device.fabric.0.lock();
        world.enter(self.number, State::Broken);
        let unanswered = world.unanswered.remove(&self.number).into_iter().flatten();
        let held = world.recall(self.number).into_iter();
        for id in unanswered.chain(held.flat_map(|it| (it.first_id..).take(it.requests.len()))) {
            let result = Err(CompletionError::Flushed);
            self.queue.push(Completion { id, result });
        }
        Ok(())
    }

    unsafe fn post(&mut self, first_id: u64, chain: &[WorkRequest]) -> io::Result<()> {
        self.device.fabric.take_step(self.device.index);
        let mut world = self.device.fabric.0.lock();
        let chain = Chain {
            queue_pair: self.number,
            queue: self.queue.clone(),
            first_id,
            requests: chain.to_vec(),
        };
        match &mut world.held {
            Some(held) => held.push(chain),
            // SAFETY: the contract is the same.
            None => unsafe { world.carry(&chain) },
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
        world.unanswered.remove(&self.number);
        world.recall(self.number);
        world.censuses.entry(self.device.index).or_default().present -= 1;
        if let Some(free) = &mut world.free_numbers {
            free.insert(self.number);
        }
    }
}
