//! The thread that posts and polls for one NIC.
//!
//! It never waits for a peer, and leaves making and destroying queue pairs to others.

use std::{
    collections::HashMap,
    hint, io, mem,
    sync::{
        Arc,
        atomic::{self, AtomicBool, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    RdmaConfig,
    device::{Completion, CompletionQueue, WorkRequest},
    drain::{Drain, Return},
    lane::{Cause, Lane, LaneId, Progress},
    link::{CHAIN_SLICES, LinkId, LinkState, PathId},
    nic::Endpoint,
    plan::Slice,
};

/// Longer than a chain takes on a fast network, so that a busy worker never sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How often deadlines and cancellations are checked while anything is posted.
const TICK: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct WorkerHandle {
    orders: mpsc::Sender<Order>,
    is_drowsy: Arc<AtomicBool>,
    queue: Arc<dyn CompletionQueue>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Debug)]
pub(crate) enum Order {
    /// Probe a connection, use it until it cannot go on, and then send it back.
    Attach {
        link: Arc<LinkState>,
        path: PathId,
        endpoint: Endpoint,
        back: Return,
    },
    /// The link has work.
    Feed(LinkId),
    /// The link has ended.
    Detach(LinkId),
    Stop,
}

impl WorkerHandle {
    pub(crate) fn spawn(
        name: &str,
        index: usize,
        queue: Arc<dyn CompletionQueue>,
        queue_depth: usize,
        config: &RdmaConfig,
    ) -> io::Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let is_drowsy = Arc::<AtomicBool>::default();
        let worker = Worker {
            index,
            queue: queue.clone(),
            inbox,
            is_drowsy: is_drowsy.clone(),
            patience: config.path_timeout.min(config.timeout),
            // Any request may fail and so report, also after its lane has stopped.
            credit: (queue_depth / 2).max(CHAIN_SLICES),
            rails: HashMap::new(),
            owners: HashMap::new(),
            drain: Drain::default(),
            last_lane: LaneId::default(),
            ready: Vec::new(),
            completions: Vec::new(),
            chain: Vec::new(),
            requests: Vec::new(),
        };
        let thread = thread::Builder::new().name(format!("rdma-{name}"));
        Ok(Self {
            orders,
            is_drowsy,
            queue,
            thread: Mutex::new(Some(thread.spawn(move || worker.run())?)),
        })
    }

    /// A worker that has stopped drops the order.
    pub(crate) fn send(&self, order: Order) {
        let _ = self.orders.send(order);
        // Pairs with the fence in `run`: either the worker sees the order, or we see it drowsy.
        atomic::fence(Ordering::SeqCst);
        if self.is_drowsy.load(Ordering::Relaxed) {
            self.queue.wake();
        }
    }

    /// Blocks until the thread has ended, and with it all its queue pairs.
    pub(crate) fn stop(&self) {
        self.send(Order::Stop);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.send(Order::Stop);
    }
}

struct Worker {
    index: usize,
    queue: Arc<dyn CompletionQueue>,
    inbox: mpsc::Receiver<Order>,
    is_drowsy: Arc<AtomicBool>,
    patience: Duration,
    /// How many more work requests the completion queue has room for.
    credit: usize,
    rails: HashMap<LinkId, Rail>,
    owners: HashMap<LaneId, LinkId>,
    drain: Drain,
    last_lane: LaneId,
    /// The rails that may be able to post.
    ready: Vec<LinkId>,
    completions: Vec<Completion>,
    chain: Vec<Slice>,
    requests: Vec<WorkRequest>,
}

/// This NIC's lanes of one link.
struct Rail {
    link: Arc<LinkState>,
    lanes: Vec<(Lane, Return)>,
    /// Where the search for the emptiest lane starts, so that equals take turns.
    turn: usize,
    landed: Option<Instant>,
}

impl Worker {
    fn run(mut self) {
        let (mut last_busy, mut last_check) = (Instant::now(), Instant::now());
        let mut is_armed = false;
        loop {
            let now = Instant::now();
            let mut is_busy = self.reap(now);
            while let Ok(order) = self.inbox.try_recv() {
                match order {
                    Order::Attach {
                        link,
                        path,
                        endpoint,
                        back,
                    } => self.attach(link, path, endpoint, back),
                    Order::Feed(link) => self.mark_ready(link),
                    Order::Detach(link) => self.detach(link),
                    Order::Stop => return,
                }
                is_busy = true;
            }
            if now >= last_check + TICK {
                self.check_deadlines(now);
                last_check = now;
            }
            self.feed_ready();

            if is_busy {
                last_busy = now;
            } else if now < last_busy + SPIN {
                hint::spin_loop();
            } else if !is_armed {
                // Whatever arrives from here on ends the wait. One more round finds the rest.
                self.is_drowsy.store(true, Ordering::Relaxed);
                atomic::fence(Ordering::SeqCst);
                self.queue.arm();
                is_armed = true;
                continue;
            } else {
                let has_deadline = !self.drain.is_empty() || self.lanes().any(Lane::is_waiting);
                self.queue.wait(has_deadline.then_some(TICK));
            }
            if mem::take(&mut is_armed) {
                self.is_drowsy.store(false, Ordering::Relaxed);
            }
        }
    }

    fn attach(&mut self, link: Arc<LinkState>, path: PathId, endpoint: Endpoint, back: Return) {
        let (link_id, id) = (link.id, self.last_lane.advance());
        let mut lane = Lane::new(id, path, endpoint, Instant::now());
        let probed = match link.has_ended() {
            true => Err(Cause::Withdrawn),
            false => lane.probe(),
        };
        if let Err(cause) = probed {
            let _ = back.send((lane, cause));
            return;
        }
        let rail = self.rails.entry(link_id).or_insert_with(|| Rail {
            link,
            lanes: Vec::new(),
            turn: 0,
            landed: None,
        });
        rail.lanes.push((lane, back));
        self.owners.insert(id, link_id);
    }

    fn detach(&mut self, link: LinkId) {
        while let Some(rail) = self.rails.get(&link) {
            self.retire(rail.lanes[0].0.id, Cause::Withdrawn);
        }
    }

    fn retire(&mut self, id: LaneId, cause: Cause) {
        let link = self.owners.remove(&id).expect("the lane is attached");
        let rail = self.rails.get_mut(&link).expect("a lane has a rail");
        let (lane, back) = rail.lanes.swap_remove(rail.position(id));
        rail.report(self.index);
        self.credit += lane.posted();
        match rail.lanes.is_empty() {
            true => drop(self.rails.remove(&link)),
            false => self.mark_ready(link),
        }
        self.drain.add(lane, cause, back, Instant::now());
    }

    /// Handles the completions that are ready, and returns whether there were any.
    fn reap(&mut self, now: Instant) -> bool {
        let mut completions = mem::take(&mut self.completions);
        self.queue.poll(&mut completions);
        let any = !completions.is_empty();
        for completion in completions.drain(..) {
            let id = LaneId::of(&completion);
            let Some(&link) = self.owners.get(&id) else {
                self.drain.complete(completion);
                continue;
            };
            let rail = self.rails.get_mut(&link).expect("a lane has a rail");
            let position = rail.position(id);
            let (lane, _) = &mut rail.lanes[position];
            match lane.complete(completion, now) {
                Ok(Progress::Proven) => rail.link.prove(lane.path),
                Ok(Progress::Landed(slices)) => {
                    self.credit += slices;
                    rail.landed = Some(now);
                }
                Err(cause) => self.retire(id, cause),
            }
            self.mark_ready(link);
        }
        self.completions = completions;
        any
    }

    fn check_deadlines(&mut self, now: Instant) {
        self.drain.expire(now);
        let check = |lane: &Lane| Some((lane.id, lane.check(self.patience, now).err()?));
        for (id, cause) in self.lanes().filter_map(check).collect::<Vec<_>>() {
            self.retire(id, cause);
        }
    }

    fn mark_ready(&mut self, link: LinkId) {
        if !self.ready.contains(&link) {
            self.ready.push(link);
        }
    }

    /// Rails that the credit does not reach keep their place in the line.
    fn feed_ready(&mut self) {
        let mut served = 0;
        while self.credit >= CHAIN_SLICES
            && let Some(&link) = self.ready.get(served)
        {
            served += 1;
            if let Err((id, cause)) = self.feed(link) {
                self.retire(id, cause);
                self.ready.push(link);
            } else if self.credit < CHAIN_SLICES {
                self.ready.push(link);
            }
        }
        self.ready.drain(..served);
    }

    fn feed(&mut self, link: LinkId) -> Result<(), (LaneId, Cause)> {
        let Some(rail) = self.rails.get_mut(&link) else {
            return Ok(());
        };
        rail.report(self.index);
        while self.credit >= CHAIN_SLICES
            && let Some(position) = rail.emptiest_lane()
            && let Some(job) = rail.link.take(self.index, &mut self.chain)
        {
            rail.turn = position + 1;
            self.credit -= self.chain.len();
            let (lane, _) = &mut rail.lanes[position];
            lane.post(job, &self.chain, &mut self.requests, Instant::now())
                .map_err(|cause| (lane.id, cause))?;
        }
        Ok(())
    }

    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        let lanes = self.rails.values().flat_map(|rail| &rail.lanes);
        lanes.map(|(lane, _)| lane)
    }
}

impl Rail {
    fn position(&self, id: LaneId) -> usize {
        let position = self.lanes.iter().position(|(lane, _)| lane.id == id);
        position.expect("the lane is attached")
    }

    fn emptiest_lane(&self) -> Option<usize> {
        let count = self.lanes.len();
        (self.turn..self.turn + count)
            .map(|position| position % count)
            .filter(|&position| self.lanes[position].0.has_room())
            .min_by_key(|&position| self.lanes[position].0.load())
    }

    fn report(&mut self, index: usize) {
        let loads = self.lanes.iter().filter_map(|(lane, _)| lane.load());
        let load = loads.reduce(|sum, load| sum + load);
        self.link.report(index, load, self.landed.take());
    }
}
