//! Inference servers that call the core as real ones do, with donors that answer at once.

use store_protocol::{ClientInfo, Fetched, Report};

use super::*;

pub(super) type Prompt = Vec<u64>;

/// How a server calls the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// One exists, one get, and one put of the rest.
    Plain,
    /// One exists for all ranks, and the rest saved in short chunks, each after a second exists.
    Vllm,
    /// Two keys a block. Each rank asks, gets and saves in batches, and stops asking at a miss.
    Sglang,
}

pub(super) struct Cluster {
    pub(super) core: Core,
    pub(super) now: Duration,
    /// The copies that donors have been told to make.
    pub(super) fetches: u64,
    last_call: u64,
    last_client: u64,
}

pub(super) struct Server {
    way: Way,
    ranks: Vec<SessionId>,
}

impl Cluster {
    /// Donors with so many pages each, the `n`th on the host `host{n}`.
    pub(super) fn new(mut config: Config, donors: &[u64]) -> Self {
        config.recovery_wait = Duration::ZERO;
        let mut cluster = Self {
            core: Core::new(config, EPOCH, StoredRoster::None, Duration::MAX),
            now: Duration::ZERO,
            fetches: 0,
            last_call: 0,
            last_client: 1 << 20,
        };
        cluster.event(Event::Tick);
        for (&pages, nth) in donors.iter().zip(0..) {
            cluster.join(nth, &format!("host{nth}:1"), pages, 0);
        }
        cluster
    }

    pub(super) fn join(&mut self, donor: u64, address: &str, pages: u64, disk_pages: u64) {
        let join = Join {
            address: address.into(),
            disk_bytes: disk_pages * PAGE,
            ..offer(SessionId(donor), pages * PAGE)
        };
        self.call(SessionId(donor), Call::Join(join));
    }

    pub(super) fn client(&mut self, tenant: &str, home: &str) -> SessionId {
        self.last_client += 1;
        let (session, caller) = (
            SessionId(self.last_client),
            ClientInfo::new(&tenant.parse().unwrap(), home),
        );
        self.core.open(session, &caller).unwrap();
        session
    }

    /// A server with a rank at each of `homes`.
    pub(super) fn server(&mut self, way: Way, homes: &[&str]) -> Server {
        let ranks = homes.iter().map(|home| self.client("", home)).collect();
        Server { way, ranks }
    }

    /// Gives the last answer to a call that `event` leads to.
    pub(super) fn event(&mut self, event: Event) -> Option<Reply> {
        let (mut events, mut answer) = (VecDeque::from([event]), None);
        while let Some(event) = events
            .pop_front()
            .or(self.core.has_background_work().then_some(Event::Background))
        {
            for output in self.core.handle(self.now, event) {
                let Output::Send(session, message) = output else {
                    continue;
                };
                match message.reply.unwrap() {
                    Reply::Orders(orders) => {
                        self.fetches += orders.fetches.len() as u64;
                        let calls =
                            obey(*orders).map(|it| Event::Received(session, ToMaster::one_way(it)));
                        events.extend(calls);
                    }
                    reply => answer = Some(reply),
                }
            }
        }
        answer
    }

    pub(super) fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.now += self.core.tick();
            self.event(Event::Tick);
        }
    }

    pub(super) fn call(&mut self, session: SessionId, call: Call) -> Reply {
        self.last_call += 1;
        let event = Event::Received(session, ToMaster::new(self.last_call, call));
        self.event(event).expect("no call has to wait")
    }

    pub(super) fn kill(&mut self, donor: u64) {
        self.event(Event::Closed(SessionId(donor)));
    }

    /// How many of `keys` the default tenant has.
    pub(super) fn count(&self, keys: &[String]) -> usize {
        let tenant = Default::default();
        keys.iter()
            .filter_map(|key| self.core.describe(&tenant, key.as_bytes()))
            .count()
    }

    /// Puts a page under each of so many new keys, one at a time, and gives the keys.
    pub(super) fn fill(&mut self, session: SessionId, prefix: &str, count: usize) -> Vec<String> {
        let keys = numbered(prefix, count);
        for key in keys.chunks(1) {
            assert_eq!(self.put(session, key), [Status::Done]);
        }
        keys
    }

    pub(super) fn report(&self) -> Report {
        self.core.report()
    }

    pub(super) fn ask(
        &mut self,
        session: SessionId,
        verb: fn(Exists) -> Call,
        keys: &[String],
    ) -> Vec<bool> {
        let keys = keys.iter().collect();
        let Reply::Statuses(answer) = self.call(session, verb(Exists { keys })) else {
            panic!("expected statuses");
        };
        answer.statuses().map(|it| it == Status::Done).collect()
    }

    /// Gets the keys, through the disks if need be, and counts those that it found.
    pub(super) fn get(&mut self, session: SessionId, keys: &[String]) -> usize {
        let (mut open, mut found) = (Lookup::of(keys.iter().collect()), 0);
        while !open.keys.is_empty() {
            let Reply::Located(located) = self.call(session, Call::Lookup(open.clone())) else {
                panic!("expected locations");
            };
            let release = Call::Release(CallRef {
                call: self.last_call,
            });
            self.event(Event::Received(session, ToMaster::one_way(release)));
            found += positions(&located, Status::Done).len();
            open.keys = open.keys.select(&positions(&located, Status::Loading));
            open.is_repeat = true;
        }
        found
    }

    /// Puts in as many rounds as it takes, and gives the last status of each key.
    pub(super) fn put_as(&mut self, session: SessionId, start: PutStart) -> Vec<Status> {
        let mut statuses = vec![Status::Again; start.lens.len()];
        let mut open: Vec<_> = (0..statuses.len()).collect();
        while !open.is_empty() {
            let round = PutStart {
                keys: start.keys.select(&open),
                lens: open.iter().map(|&at| start.lens[at]).collect(),
                ..start.clone()
            };
            let Reply::Located(located) = self.call(session, Call::PutStart(round)) else {
                panic!("expected locations");
            };
            if located.token.is_some() {
                let (put, failed) = (self.last_call, Vec::new());
                self.call(session, Call::PutEnd(PutEnd { put, failed }));
            }
            open.iter()
                .zip(&located.objects)
                .for_each(|(&at, it)| statuses[at] = it.status);
            open.retain(|&at| statuses[at] == Status::Again);
        }
        statuses
    }

    /// Puts a page under each key.
    pub(super) fn put(&mut self, session: SessionId, keys: &[String]) -> Vec<Status> {
        self.put_as(session, put_of(keys, PAGE))
    }

    /// The segments that have the values of `keys`.
    pub(super) fn segments_of(&self, keys: &[String]) -> BTreeSet<String> {
        let stats = keys
            .iter()
            .filter_map(|key| self.core.describe(&Default::default(), key.as_bytes()));
        stats.flat_map(|it| it.segments).collect()
    }
}

/// What a donor answers, once it has done all at once.
fn obey(orders: Orders) -> impl Iterator<Item = Call> {
    let ack = Ack {
        round: orders.amendment.as_ref().map_or(0, |it| it.revision.serial),
        sequence: orders.sequence,
        sent_at_micros: orders.sent_at_micros,
        page: orders.report.then(|| ManifestPage {
            copies: Vec::new(),
            is_last: true,
        }),
        ..Ack::default()
    };
    let sequence = orders.sequence;
    let synced = orders.sync.then_some(Synced { sequence });
    let fetches = orders.fetches.iter().map(|it| it.placement);
    let landed: Vec<_> = fetches
        .chain(orders.loads.iter().map(|it| it.placement))
        .collect();
    let fetched = (!landed.is_empty()).then(|| Fetched {
        landed,
        ..Fetched::default()
    });
    [Call::Ack(ack)]
        .into_iter()
        .chain(synced.map(Call::Synced))
        .chain(fetched.map(Call::Fetched))
}

fn positions(located: &Located, status: Status) -> Vec<usize> {
    let positions = 0..located.objects.len();
    positions
        .filter(|&at| located.objects[at].status == status)
        .collect()
}

fn leading(found: &[bool]) -> usize {
    found.iter().take_while(|&&it| it).count()
}

impl Server {
    /// Serves the prompts, and gives the share of their blocks that came from the store.
    pub(super) fn hit_rate(&self, cluster: &mut Cluster, prompts: &[Prompt]) -> f64 {
        let hits: usize = prompts.iter().map(|it| self.serve(cluster, it)).sum();
        hits as f64 / prompts.iter().map(Vec::len).sum::<usize>() as f64
    }

    /// Serves a prompt whose blocks take a page each, and says how many came from the store.
    pub(super) fn serve(&self, cluster: &mut Cluster, prompt: &[u64]) -> usize {
        let (hits, ranks) = (self.look_up(cluster, prompt), || {
            self.ranks.iter().copied().enumerate()
        });
        let (get_blocks, put_blocks) = match self.way {
            Way::Plain => (usize::MAX, usize::MAX),
            Way::Vllm => (usize::MAX, 16),
            Way::Sglang => (128, 128),
        };
        for blocks in prompt[..hits].chunks(get_blocks) {
            for (rank, session) in ranks() {
                let mut keys = self.keys(rank, blocks);
                let turn = usize::from(self.way == Way::Vllm) * rank % keys.len();
                keys.rotate_left(turn);
                cluster.get(session, &keys);
            }
        }
        let len = PAGE / self.all_keys(&[0]).len() as u64;
        for blocks in prompt[hits..].chunks(put_blocks) {
            for (rank, session) in ranks() {
                let mut keys = self.keys(rank, blocks);
                if self.way != Way::Plain {
                    let mut found = cluster.ask(session, Call::Exists, &keys).into_iter();
                    keys.retain(|_| found.next() == Some(false));
                }
                cluster.put_as(session, put_of(&keys, len));
            }
        }
        hits
    }

    /// How many leading blocks of a prompt the store has, with no effect on it.
    pub(super) fn usable(&self, cluster: &mut Cluster, prompt: &[u64]) -> usize {
        let found = cluster.ask(self.ranks[0], Call::Probe, &self.all_keys(prompt));
        leading(&found) / self.all_keys(&[0]).len()
    }

    pub(super) fn all_keys(&self, blocks: &[u64]) -> Vec<String> {
        let of_block =
            |&block| (0..self.ranks.len()).flat_map(move |rank| self.keys(rank, &[block]));
        blocks.iter().flat_map(of_block).collect()
    }

    fn look_up(&self, cluster: &mut Cluster, prompt: &[u64]) -> usize {
        if self.way != Way::Sglang {
            return leading(&cluster.ask(self.ranks[0], Call::Exists, &self.all_keys(prompt)))
                / self.ranks.len();
        }
        let of_rank = |(rank, &session)| {
            let mut hits = 0;
            for blocks in prompt.chunks(128) {
                let found =
                    leading(&cluster.ask(session, Call::Exists, &self.keys(rank, blocks))) / 2;
                hits += found;
                if found < blocks.len() {
                    break;
                }
            }
            hits
        };
        self.ranks.iter().enumerate().map(of_rank).min().unwrap()
    }

    fn keys(&self, rank: usize, blocks: &[u64]) -> Vec<String> {
        let parts = if self.way == Way::Sglang {
            &["k", "v"][..]
        } else {
            &[""]
        };
        let of_block = |block| {
            parts
                .iter()
                .map(move |part| format!("{block}_{rank}{part}"))
        };
        blocks.iter().flat_map(of_block).collect()
    }
}
