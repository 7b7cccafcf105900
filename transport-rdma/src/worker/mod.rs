//! The thread that posts and polls for one NIC.
//!
//! It never waits for a peer, and leaves making and destroying queue pairs to others.

mod rail;

use std::{
    collections::{BTreeMap, HashMap},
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
use transport_core::Topology;

use self::rail::Rail;
use crate::{
    RdmaConfig,
    cache::{EndpointCache, SieveHand},
    device::{Completion, CompletionQueue, WorkRequest},
    drain::{Drain, LaneReturn},
    lane::{Cause, Connected, Landed, Lane, LaneId, Progress, Role},
    link::{LinkId, LinkState},
    plan::{CHAIN_SLICES, Slice},
    silence::Timeouts,
};

/// Longer than a chain takes on a fast network, so that a busy worker never sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How often deadlines and cancellations are checked while anything is posted.
const TICK: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct WorkerHandle {
    commands: mpsc::Sender<Command>,
    is_parking: Arc<AtomicBool>,
    queue: Arc<dyn CompletionQueue>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Debug)]
pub(crate) enum Command {
    /// Probe a connection, use it until it cannot go on, and then send it back.
    Attach {
        link: Arc<LinkState>,
        connected: Connected,
        back: LaneReturn,
    },
    /// The link has work.
    Feed(LinkId),
    /// The link has ended.
    Detach(LinkId),
    /// Probe the link's paths that are not at work.
    Probe(LinkId),
    /// Close the link's extra connections, once they have drained.
    Shed(LinkId),
    /// A port or the injected faults have changed.
    Review,
    /// The endpoint cache is overbooked.
    MakeRoom,
    Stop,
}

impl WorkerHandle {
    pub(crate) fn spawn(
        name: &str,
        index: usize,
        queue: Arc<dyn CompletionQueue>,
        queue_depth: usize,
        cache: Arc<EndpointCache>,
        config: &RdmaConfig,
        topology: &Topology,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let is_parking = Arc::<AtomicBool>::default();
        let worker = Worker {
            index,
            queue: queue.clone(),
            inbox,
            is_parking: is_parking.clone(),
            doubt_after: Timeouts::new(config).doubt,
            slice_bytes: config.slice_bytes,
            // Any request may fail and so report, also after its lane has stopped.
            credit: (queue_depth / 2).max(CHAIN_SLICES),
            rails: HashMap::new(),
            owners: BTreeMap::new(),
            cache,
            sieve: SieveHand::default(),
            drain: Drain::default(),
            last_lane: LaneId::default(),
            ready: Vec::new(),
            watched: Vec::new(),
            completions: Vec::new(),
            chain: Vec::new(),
            requests: Vec::new(),
        };
        let (node, topology) = (topology.node_of_nic(name), topology.clone());
        let work = move || {
            if let Some(Err(error)) = node.map(|node| topology.pin_thread(node)) {
                tracing::warn!(%error, "an RDMA worker is not pinned near its NIC");
            }
            worker.run();
        };
        let thread = thread::Builder::new().name(format!("rdma-{name}"));
        Ok(Self {
            commands,
            is_parking,
            queue,
            thread: Mutex::new(Some(thread.spawn(work)?)),
        })
    }

    /// A worker that has stopped drops the command.
    pub(crate) fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        // Pairs with the fence in `run`: either the worker sees the command, or we see it parking.
        atomic::fence(Ordering::SeqCst);
        if self.is_parking.load(Ordering::Relaxed) {
            self.queue.wake();
        }
    }

    /// Blocks until the thread has ended, and with it all its queue pairs.
    pub(crate) fn stop(&self) {
        self.send(Command::Stop);
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

struct Worker {
    index: usize,
    queue: Arc<dyn CompletionQueue>,
    inbox: mpsc::Receiver<Command>,
    is_parking: Arc<AtomicBool>,
    doubt_after: Duration,
    slice_bytes: usize,
    /// How many more work requests the completion queue has room for.
    credit: usize,
    rails: HashMap<LinkId, Rail>,
    /// Oldest first.
    owners: BTreeMap<LaneId, LinkId>,
    cache: Arc<EndpointCache>,
    sieve: SieveHand<LaneId>,
    drain: Drain,
    last_lane: LaneId,
    /// The rails that may be able to post.
    ready: Vec<LinkId>,
    /// The rails that may be waiting for an answer. Among thousands, most are not.
    watched: Vec<LinkId>,
    completions: Vec<Completion>,
    chain: Vec<Slice>,
    requests: Vec<WorkRequest>,
}

impl Worker {
    fn run(mut self) {
        let (mut last_busy, mut last_check) = (Instant::now(), Instant::now());
        let mut is_armed = false;
        loop {
            let now = Instant::now();
            let mut is_busy = self.reap(now);
            while let Ok(command) = self.inbox.try_recv() {
                match command {
                    Command::Attach {
                        link,
                        connected,
                        back,
                    } => {
                        let id = self.last_lane.advance();
                        self.attach(link, Lane::new(id, connected, now), back);
                    }
                    Command::Feed(link) => self.mark_ready(link),
                    Command::Detach(link) => self.detach(link),
                    Command::Probe(link) => self.probe(link),
                    Command::Shed(link) => self.shed(link),
                    Command::Review => self.review(),
                    Command::MakeRoom => {}
                    Command::Stop => return,
                }
                is_busy = true;
            }
            if now >= last_check + TICK {
                self.check_deadlines(now);
                last_check = now;
            }
            self.feed_ready();
            // After feeding, so that a new connection carries something before it is evicted.
            self.make_room();

            if is_busy {
                last_busy = now;
            } else if now < last_busy + SPIN {
                hint::spin_loop();
            } else if !is_armed {
                // Whatever arrives from here on ends the wait. One more round finds the rest.
                self.is_parking.store(true, Ordering::Relaxed);
                atomic::fence(Ordering::SeqCst);
                self.queue.arm();
                is_armed = true;
                continue;
            } else {
                let has_deadline = !self.drain.is_empty() || !self.watched.is_empty();
                self.queue.wait(has_deadline.then_some(TICK));
            }
            if mem::take(&mut is_armed) {
                self.is_parking.store(false, Ordering::Relaxed);
            }
        }
    }

    fn attach(&mut self, link: Arc<LinkState>, mut lane: Lane, back: LaneReturn) {
        let probed = match link.conditions(lane.path) {
            _ if link.has_ended() => Err(Cause::Withdrawn),
            Err(failure) => Err(Cause::Failed(failure)),
            Ok(fault) => {
                lane.fault = fault;
                lane.probe(Instant::now())
            }
        };
        if let Err(cause) = probed {
            let _ = back.send((lane, cause));
            return;
        }
        self.owners.insert(lane.id, link.id);
        let rail = self.rails.entry(link.id).or_insert_with(|| Rail::new(link));
        rail.lanes.push((lane, back));
        rail.watch(&mut self.watched);
    }

    fn probe(&mut self, link: LinkId) {
        let Some(rail) = self.rails.get_mut(&link) else {
            return;
        };
        rail.watch(&mut self.watched);
        let (lanes, now) = (rail.lanes.iter_mut(), Instant::now());
        let broken = lanes.filter_map(|(lane, _)| Some((lane.id, lane.probe(now).err()?)));
        for (id, cause) in broken.collect::<Vec<_>>() {
            self.retire(id, cause);
        }
    }

    fn review(&mut self) {
        let mut barred = Vec::new();
        for rail in self.rails.values_mut() {
            for (lane, _) in &mut rail.lanes {
                match rail.link.conditions(lane.path) {
                    Ok(fault) => lane.fault = fault,
                    Err(failure) => barred.push((lane.id, failure)),
                }
            }
        }
        for (id, failure) in barred {
            self.retire(id, Cause::Failed(failure));
        }
    }

    fn make_room(&mut self) {
        while self.cache.is_overbooked()
            && let Some(id) = self.sieve.victim(&self.owners, |id, link| {
                let rail = self.rails.get_mut(link).expect("a lane has a rail");
                rail.lane(id).is_spared()
            })
        {
            let rail = &self.rails[&self.owners[&id]];
            rail.link
                .note_eviction(rail.lanes[rail.position(id)].0.path);
            self.evict(id);
        }
    }

    fn shed(&mut self, link: LinkId) {
        let lanes = self.rails.get(&link).into_iter().flat_map(Rail::lanes);
        let extras = lanes.filter(|lane| lane.role != Role::Needed);
        for id in extras.map(|lane| lane.id).collect::<Vec<_>>() {
            self.evict(id);
        }
    }

    /// A lane that has work posted is retired when that has completed.
    fn evict(&mut self, id: LaneId) {
        let rail = self.rails.get_mut(&self.owners[&id]);
        let lane = rail.expect("a lane has a rail").lane(id);
        lane.give_up_claim();
        if lane.has_drained() {
            self.retire(id, Cause::Evicted);
        }
    }

    fn detach(&mut self, link: LinkId) {
        while let Some(rail) = self.rails.get(&link) {
            self.retire(rail.lanes[0].0.id, Cause::Withdrawn);
        }
    }

    fn retire(&mut self, id: LaneId, cause: Cause) {
        let link = self.owners.remove(&id).expect("the lane is attached");
        let rail = self.rails.get_mut(&link).expect("a lane has a rail");
        let (mut lane, back) = rail.lanes.swap_remove(rail.position(id));
        lane.give_up_claim();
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
            let lane = rail.lane(id);
            let progress = lane.complete(completion, now);
            let (path, has_drained) = (lane.path, lane.has_drained());
            let proves_path = lane.role != Role::Widening && lane.is_proven();
            match &progress {
                Ok(Progress::Probed(latency)) => {
                    rail.link.note_answer(now);
                    if proves_path {
                        rail.link.prove(path, *latency);
                    }
                }
                Ok(Progress::Landed(Landed { slices, bytes, .. })) => {
                    self.credit += slices;
                    rail.landed = Some(now);
                    rail.link.note_carried(path, *bytes);
                }
                Err(_) => {}
            }
            match progress {
                Err(cause) => self.retire(id, cause),
                Ok(_) if has_drained => self.retire(id, Cause::Evicted),
                // Only now may the batch end, so that its caller finds its bytes counted.
                Ok(Progress::Landed(Landed { job, .. })) => drop(job),
                Ok(Progress::Probed(_)) => {}
            }
            self.mark_ready(link);
        }
        self.completions = completions;
        any
    }

    fn check_deadlines(&mut self, now: Instant) {
        self.drain.expire(now);
        // A rail that was dropped and made again is listed twice.
        self.watched.sort_unstable();
        self.watched.dedup();
        let mut ended = Vec::new();
        self.watched.retain(|link| {
            let rail = self.rails.get_mut(link);
            rail.is_some_and(|rail| rail.check(self.doubt_after, now, &mut ended))
        });
        for (id, cause) in ended {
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
        // No link takes more credit than it leaves, so one that is stuck cannot starve the rest.
        // A rail that this stops has work posted, and is fed again when that ends.
        while self.credit >= rail.posted() + CHAIN_SLICES
            && let open = rail.open_remotes()
            && let Some((job, remotes)) = rail.link.take(self.index, open, &mut self.chain)
        {
            self.credit -= self.chain.len();
            rail.watch(&mut self.watched);
            let lane = rail.next_lane(remotes);
            lane.post(
                job,
                &self.chain,
                self.slice_bytes,
                &mut self.requests,
                Instant::now(),
            )
            .map_err(|cause| (lane.id, cause))?;
        }
        Ok(())
    }
}
