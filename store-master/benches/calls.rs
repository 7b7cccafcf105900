//! What each call costs the master's core, without sockets, in a full store of few or many donors.
//!
//! `cargo bench -p store-master --features simulation --bench calls`

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use store_master::Config;
use store_master::simulation::{Core, Event, Output, SessionId, StoredRoster};
use store_protocol::{
    Ack, Call, CallRef, ClientInfo, Exists, Extent, Join, Keys, Lookup, ManifestPage, PutEnd,
    PutStart, Reply, ToMaster,
};

const OBJECTS: u64 = 1_000_000;
const VALUE_BYTES: u64 = 4096;
/// As long as SGLang's: a hash in hexadecimal, and a suffix.
const KEY_BYTES: usize = 68;
const PROMPT_KEYS: u64 = 32;
const REQUESTS: u32 = 20_000;
const SCATTERED_KEYS: u32 = 256;
const REQUESTS_PER_TICK: u32 = 100;
const CLIENT: SessionId = SessionId(u64::MAX);

fn main() {
    println!("donors  keys  exists hit   get  exists miss   put   (ns a call)");
    for donors in [10, 1000] {
        for keys in [1, PROMPT_KEYS] {
            let [hit, get, miss, put] = measure(donors, keys).map(|it| (it / REQUESTS).as_nanos());
            println!("{donors:6} {keys:5} {hit:11} {get:5} {miss:12} {put:5}");
        }
    }
    let scattered = measure_scattered().as_nanos();
    println!("stat of {SCATTERED_KEYS} random keys: {scattered} ns a key");
}

/// The keys of a prompt lie side by side in the index. These share no cache line.
fn measure_scattered() -> Duration {
    let (mut store, mut rng) = (Store::new(2), fastrand::Rng::with_seed(0));
    (0..OBJECTS / PROMPT_KEYS).for_each(|n| _ = store.put(keys_from(n * PROMPT_KEYS, PROMPT_KEYS)));
    let stat = |_| {
        let keys = (0..SCATTERED_KEYS).map(|_| key(rng.u64(..OBJECTS)));
        store.call(CLIENT, Call::Stat(Lookup::of(keys.collect())))
    };
    let calls = OBJECTS as u32 / SCATTERED_KEYS;
    (0..calls).map(stat).sum::<Duration>() / (calls * SCATTERED_KEYS)
}

/// Each round gets a prompt that is there, and then misses and puts a new one.
fn measure(donors: u64, keys: u64) -> [Duration; 4] {
    let (mut store, mut rng) = (Store::new(donors), fastrand::Rng::with_seed(0));
    let mut next = OBJECTS + OBJECTS / 2;
    (0..next / PROMPT_KEYS).for_each(|n| _ = store.put(keys_from(n * PROMPT_KEYS, PROMPT_KEYS)));

    let mut times = [Duration::ZERO; 4];
    for request in 0..REQUESTS {
        let first = (next - rng.u64(keys..OBJECTS / 4)) / keys * keys;
        let (old, new) = (keys_from(first, keys), keys_from(next, keys));
        next += keys;
        times[0] += store.call(CLIENT, Call::Exists(Exists { keys: old.clone() }));
        times[1] += store.call(CLIENT, Call::Lookup(Lookup::of(old)));
        times[1] += store.call(
            CLIENT,
            Call::Release(CallRef {
                call: store.last_call,
            }),
        );
        times[2] += store.call(CLIENT, Call::Exists(Exists { keys: new.clone() }));
        times[3] += store.put(new);
        if request % REQUESTS_PER_TICK == 0 {
            store.now += store.core.tick();
            store.handle(Event::Tick);
        }
    }
    times
}

struct Store {
    core: Core,
    now: Duration,
    last_call: u64,
}

impl Store {
    fn new(donors: u64) -> Self {
        let mut config = Config::default();
        config.recovery_wait = Duration::ZERO;
        let mut store = Self {
            core: Core::new(config, 1, StoredRoster::None, Duration::MAX),
            now: Duration::ZERO,
            last_call: 0,
        };
        let caller = ClientInfo::new(&Default::default(), "client:1");
        store.core.open(CLIENT, &caller).expect("it is the first");
        for donor in 0..donors {
            let join = Join {
                donor,
                address: format!("host{}:{donor}", donor / 8),
                memory: Extent {
                    addr: 0,
                    len: OBJECTS / donors * VALUE_BYTES,
                },
                ..Join::default()
            };
            store.call(SessionId(donor), Call::Join(join));
        }
        store
    }

    fn put(&mut self, keys: Keys) -> Duration {
        let lens = vec![VALUE_BYTES; keys.len()];
        let start = PutStart {
            keys,
            lens,
            replicas: 1,
            ..PutStart::default()
        };
        let starting = self.call(CLIENT, Call::PutStart(start));
        let (put, failed) = (self.last_call, Vec::new());
        starting + self.call(CLIENT, Call::PutEnd(PutEnd { put, failed }))
    }

    fn call(&mut self, session: SessionId, call: Call) -> Duration {
        self.last_call += 1;
        self.handle(Event::Received(
            session,
            ToMaster::new(self.last_call, call),
        ))
    }

    /// Times an event, and the answers of donors that obey at once.
    fn handle(&mut self, event: Event) -> Duration {
        let (mut events, started) = (VecDeque::from([event]), Instant::now());
        while let Some(event) = events.pop_front() {
            for output in self.core.handle(self.now, event) {
                if let Output::Send(session, message) = output
                    && let Some(Reply::Orders(orders)) = message.reply
                {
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
                    events.push_back(Event::Received(session, ToMaster::one_way(Call::Ack(ack))));
                }
            }
        }
        started.elapsed()
    }
}

fn keys_from(first: u64, count: u64) -> Keys {
    (first..first + count).map(key).collect()
}

fn key(number: u64) -> [u8; KEY_BYTES] {
    let mut key = [b'k'; KEY_BYTES];
    key[..8].copy_from_slice(&number.to_le_bytes());
    key
}
