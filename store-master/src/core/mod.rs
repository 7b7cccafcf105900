//! The master's decisions, with no I/O and no clock.
//!
//! The same events at the same times give the same outputs, so nothing here may depend on the
//! order of a hash table.

mod allocator;
mod barriers;
mod catalog;
mod census;
mod donors;
mod groups;
mod holds;
mod ids;
mod index;
mod list;
mod membership;
mod pins;
mod placement;
mod policy;
mod puts;
mod reads;
mod removes;
mod reports;
#[cfg(test)]
mod tests;

use std::time::Duration;

use store_protocol::{Call, FromMaster, Keys, Reason, Reply, ToMaster};
use te_metrics::store::{MasterCall, Tally};

use self::barriers::{Barriers, Sequel};
use self::catalog::Catalog;
use self::census::Census;
use self::holds::Holds;
use self::ids::Ids;
use self::index::Slot;
use self::puts::Puts;
use crate::Config;

/// The whole state of a master.
pub(crate) struct Core {
    config: Config,
    /// The time of the event in hand, since the master started.
    now: Duration,
    ids: Ids,
    catalog: Catalog,
    guards: Holds<Vec<Slot>>,
    puts: Puts,
    barriers: Barriers,
    census: Census,
    tally: Tally,
    /// When the master started or last lost a donor, after which donors are likely to join.
    roster_shrank_at: Duration,
    outputs: Vec<Output>,
}

/// Names a connection. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionId(pub(crate) u64);

/// Something that happened.
#[derive(Debug)]
pub(crate) enum Event {
    Received(SessionId, ToMaster),
    Closed(SessionId),
    /// [`Config::tick`] has passed.
    Tick,
}

/// Something to do, in the order given.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Output {
    Send(SessionId, FromMaster),
    Close(SessionId),
    Evicted { objects: u64, bytes: u64 },
}

/// Names a call, and the guard or reservation that it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CallId {
    session: SessionId,
    id: u64,
}

impl CallId {
    /// Another call of the same connection.
    fn sibling(self, id: u64) -> Self {
        Self { id, ..self }
    }
}

impl Core {
    /// An empty master. `epoch` should be above that of every earlier master.
    pub(crate) fn new(config: Config, epoch: u64) -> Self {
        Self {
            now: Duration::ZERO,
            ids: Ids::new(epoch),
            catalog: Catalog::new(&config),
            guards: Holds::new(config.guard),
            puts: Puts::new(config.reservation),
            barriers: Barriers::default(),
            census: Census::default(),
            tally: Tally::default(),
            roster_shrank_at: Duration::ZERO,
            outputs: Vec::new(),
            config,
        }
    }

    /// Takes an event. `now` counts from the master's start and never goes back.
    pub(crate) fn handle(&mut self, now: Duration, event: Event) -> impl Iterator<Item = Output> {
        self.now = now;
        let evicted_before = self.catalog.evicted;
        match event {
            Event::Received(session, ToMaster { id, call }) => {
                self.dispatch(CallId { session, id }, call);
            }
            Event::Closed(session) => {
                // Its guards stay: a reader that lost the master may still be reading.
                self.revoke_puts_of(session);
                self.census.forget(session);
                self.drop_donor_of(session, "its connection closed");
                self.resume_puts();
            }
            Event::Tick => {
                self.catalog.expire_leases_and_pins(now);
                self.expire_guards();
                self.expire_reservations();
                self.send_heartbeats();
                let oldest = now.saturating_sub(self.config.donor_timeout);
                self.census.forget_older_than(oldest);
                self.resume_puts();
            }
        }

        for (session, orders) in self.catalog.donors.take_orders(now) {
            let message = FromMaster::new(0, Reply::Orders(orders));
            self.outputs.push(Output::Send(session, message));
        }
        let evicted = self.catalog.evicted;
        if evicted != evicted_before {
            self.tally
                .count_shortages(evicted.rooms - evicted_before.rooms, 0);
            self.outputs.push(Output::Evicted {
                objects: evicted.objects - evicted_before.objects,
                bytes: evicted.bytes - evicted_before.bytes,
            });
        }
        self.outputs.drain(..)
    }

    fn dispatch(&mut self, call: CallId, body: Option<Call>) {
        if body
            .as_ref()
            .and_then(keys_of)
            .is_some_and(|keys| !keys.fit_one_call())
        {
            return self.refuse(
                call,
                Reason::OverLimit,
                "too many keys; use smaller batches",
            );
        }
        // The arms that return cannot have made room for a waiting put.
        match body {
            Some(Call::Exists(exists)) => return self.exists(call, &exists.keys),
            Some(Call::Lookup(lookup)) => return self.lookup(call, &lookup.keys),
            Some(Call::Probe(probe)) => return self.probe(call, &probe.keys),
            Some(Call::LeadingHits(run)) => return self.leading_hits(call, &run.keys),
            Some(Call::Stat(stat)) => return self.stat(call, &stat.keys),
            Some(Call::PutStart(start)) => return self.start_put(call, start),
            Some(Call::Usage(_)) => return self.reply(call, Reply::Usage(self.usage())),
            Some(Call::Heartbeat(it)) => {
                self.tally.count(MasterCall::Heartbeat, 1, 0);
                return self.census.hear(call.session, it, self.now);
            }
            Some(Call::Renew(hold)) => {
                self.guards.renew(call.sibling(hold.call), self.now);
                return self.puts.renew(call.sibling(hold.call), self.now);
            }
            Some(Call::Release(hold)) => {
                self.release_guard(call.sibling(hold.call));
                self.revoke_put(call.sibling(hold.call));
            }
            Some(Call::PutEnd(end)) => self.end_put(call, end),
            Some(Call::Remove(remove)) => self.remove(call, &remove),
            Some(Call::Sweep(sweep)) => self.sweep(call, sweep),
            Some(Call::Join(join)) => self.join(call, join),
            Some(Call::Ack(ack)) => self.acknowledge(call.session, ack),
            Some(Call::Leave(_)) => self.leave(call),
            Some(Call::Hello(_)) => self.refuse(call, Reason::Malformed, "a second hello"),
            None | Some(Call::Fetched(_)) => {
                let detail = "the master does not know this call; upgrade the master";
                self.refuse(call, Reason::UnknownCall, detail);
            }
        }
        self.resume_puts();
    }

    /// Runs `sequel` once `donors` have carried out every order given to them so far, or are gone.
    fn after_orders(&mut self, donors: impl IntoIterator<Item = donors::DonorId>, sequel: Sequel) {
        if let Some(sequel) = self
            .barriers
            .raise(&mut self.catalog.donors, donors, sequel)
        {
            self.run(sequel);
        }
    }

    /// Tells barriers that one of their donors has answered or is gone.
    fn pass(&mut self, barriers: Vec<barriers::BarrierId>) {
        for barrier in barriers {
            if let Some(sequel) = self.barriers.pass(barrier) {
                self.run(sequel);
            }
        }
    }

    fn run(&mut self, sequel: Sequel) {
        match sequel {
            Sequel::Reply(call, reply) => self.reply(call, reply),
            Sequel::Announce(put) => self.announce_put(put),
            Sequel::Publish {
                call,
                items,
                replaces,
            } => self.publish_put(call, &items, replaces),
        }
    }

    fn reply(&mut self, call: CallId, reply: Reply) {
        if call.id != 0 {
            let message = FromMaster::new(call.id, reply);
            self.outputs.push(Output::Send(call.session, message));
        }
    }

    fn refuse(&mut self, call: CallId, reason: Reason, detail: &str) {
        self.reply(call, Reply::refusal(reason, detail));
    }
}

fn keys_of(call: &Call) -> Option<&Keys> {
    match call {
        Call::Exists(it) | Call::Probe(it) | Call::LeadingHits(it) => Some(&it.keys),
        Call::Lookup(it) | Call::Stat(it) => Some(&it.keys),
        Call::PutStart(start) => Some(&start.keys),
        Call::Remove(remove) => Some(&remove.keys),
        _ => None,
    }
}
