//! Where each event goes: [`Core::handle`], the timers, and the dispatch of calls.

mod background;
mod clients;
mod confirm;
mod fetch;
mod handover;
mod hit_rate;
mod kv_events;
mod load;
mod lookup;
mod membership;
mod offload;
mod put;
mod recovery;
mod remove;
mod repair;
mod reports;
mod requests;
mod reserve;
mod roster;
mod tasks;
mod upsert;
mod waiting;

use std::time::Duration;

use store_protocol::{Call, FromMaster, Keys, Reason, Reply, ToMaster};
use te_metrics::store::MasterCall;

pub(crate) use self::kv_events::{ChangePage, Cursor};
pub use self::reports::{Segment, Stat};
use super::ids::{BarrierId, CallId, DonorId, SessionId};
use super::inflight::{Continuation, LookupWait};
use super::{Core, Event, Output};

impl Core {
    /// Takes an event. `now` counts from the master's start and never goes back.
    pub fn handle(&mut self, now: Duration, event: Event) -> impl Iterator<Item = Output> {
        self.now = now;
        if let Event::Leads { until } = event {
            self.leads_until = self.leads_until.max(until);
        }
        if !self.is_deposed {
            self.is_deposed = now >= self.leads_until;
            match self.is_deposed {
                true => self.outputs.push(Output::Deposed),
                false => self.apply(event),
            }
        }
        self.outputs.drain(..)
    }

    fn apply(&mut self, event: Event) {
        let evicted_before = self.catalog.evicted;
        match event {
            Event::Received(session, message) => {
                if let Some(ToMaster { id, call }) = self.defer_during_recovery(session, message) {
                    self.dispatch(CallId { session, id }, call);
                }
            }
            Event::Closed(session) => self.close(session),
            Event::Tick => self.run_timers(),
            Event::Background => {
                self.work_in_background();
                self.resume_puts();
            }
            Event::Leads { .. } => {}
            Event::Quotas(quotas) => self.catalog.tenants.set_quotas(&quotas),
            Event::RosterSaved => self.end_save(),
            Event::Refused(donor) => self.note_death(&donor),
        }
        self.end_recovery_if_due();
        self.end_handovers_if_due();
        self.advance_roster();
        self.catalog.announce();

        self.catalog
            .donors
            .take_orders(self.now, |session, orders| {
                let message = FromMaster::new(0, Reply::Orders(orders.into()));
                self.outputs.push(Output::Send(session, message));
            });
        self.counters
            .count_spills(std::mem::take(&mut self.catalog.spilled_bytes));
        let evicted = self.catalog.evicted;
        if evicted != evicted_before {
            self.counters
                .count_shortages(evicted.rooms - evicted_before.rooms, 0);
            self.outputs.push(Output::Evicted {
                objects: evicted.objects - evicted_before.objects,
                bytes: evicted.bytes - evicted_before.bytes,
            });
        }
    }

    fn close(&mut self, session: SessionId) {
        if let Some(recovery) = &mut self.recovery {
            recovery.forget(session);
        }
        // Its guards stay: a reader that lost the master may still be reading.
        self.revoke_puts_of(session);
        self.loads.forget(session);
        self.heartbeats.forget(session);
        self.forget_client(session);
        if let Some(donor) = self.catalog.donors.of_session(session) {
            self.disconnect(donor, "its connection closed");
        }
        self.resume_puts();
    }

    fn run_timers(&mut self) {
        drop(self.take_garbage());
        self.catalog.expire_leases_and_pins(self.now);
        self.expire_guards();
        self.expire_reservations();
        self.catalog.donors.retry_moves();
        self.poll_donors();
        self.run_roster_timers();
        self.earn_repair_credit();
        self.tasks.tick(self.now);
        self.check_limits();
        let oldest = self.now.saturating_sub(self.config.donor_timeout);
        self.heartbeats.forget_older_than(oldest);
        self.catalog.measure();
        self.meter
            .sample_if_due(self.now, self.catalog.policy.shadow_misses());
        self.dismiss_waiters();
        self.resume_all_puts();
    }

    fn dispatch(&mut self, call: CallId, body: Option<Call>) {
        let keys = body.as_ref().and_then(keys_of);
        if keys.is_some_and(|it| !it.fit_one_call()) {
            let detail = "too many keys; use smaller batches";
            return self.refuse(call, Reason::OverLimit, detail);
        }
        // The arms that return cannot have made room for a waiting put.
        match body {
            Some(Call::Exists(exists)) => return self.exists(call, &exists.keys),
            Some(Call::Lookup(lookup)) => return self.lookup(call, &lookup, LookupWait::None),
            Some(Call::AwaitLookup(lookup)) => {
                return self.lookup(call, &lookup, LookupWait::Since(self.now));
            }
            Some(Call::Probe(probe)) => return self.probe(call, &probe.keys),
            Some(Call::LeadingHits(run)) => return self.leading_hits(call, &run.keys),
            Some(Call::Stat(stat)) => return self.stat(call, &stat.keys),
            Some(Call::PutStart(start)) => return self.start_put(call, start, false),
            Some(Call::Usage(_)) => return self.reply(call, Reply::Usage(self.usage())),
            Some(Call::Ping(_)) => return self.pong(call),
            Some(Call::Report(_)) => return self.reply(call, Reply::Report(self.report().into())),
            Some(Call::Heartbeat(it)) => {
                self.counters.count(MasterCall::Heartbeat, 1, 0);
                return self.heartbeats.hear(call.session, it, self.now);
            }
            Some(Call::Renew(taken)) => {
                self.guards.renew(call.sibling(taken.call), self.now);
                return self.puts.renew(call.sibling(taken.call), self.now);
            }
            Some(Call::StartTask(start)) => return self.start_task(call, start),
            Some(Call::QueryTask(query)) => return self.report_task(call, query.id),
            Some(Call::WithdrawDisk(_)) => return self.withdraw_disk(call),
            Some(Call::Release(taken)) => {
                let taken = call.sibling(taken.call);
                self.loads.take_waiter(taken);
                match self.guards.remove(taken) {
                    Some(guarded) => return self.release_guard(guarded),
                    None => self.revoke_put(taken),
                }
            }
            Some(Call::PutEnd(end)) => self.end_put(call, end),
            Some(Call::Publish(put)) => self.end_sealing_put(call, call.sibling(put.call)),
            Some(Call::Sealed(put)) => self.free_seals(call.sibling(put.call)),
            Some(Call::Remove(remove)) => self.remove(call, &remove),
            Some(Call::ClearReplicas(clear)) => self.clear_replicas(call, &clear),
            Some(Call::Sweep(sweep)) => self.sweep(call, sweep),
            Some(Call::Join(join)) => self.join(call, join),
            Some(Call::Ack(ack)) => self.acknowledge(call.session, ack),
            Some(Call::Synced(synced)) => return self.synced(call.session, synced),
            Some(Call::Fetched(fetched)) => self.fetched(call.session, fetched),
            Some(Call::Leave(leave)) => self.leave(call, leave),
            Some(Call::Hello(_)) => self.refuse(call, Reason::Malformed, "a second hello"),
            None => self.refuse(call, Reason::Malformed, "an unknown call"),
        }
        self.resume_lookups();
        self.resume_puts();
    }

    /// Runs `then` once `donors` have carried out every order given to them so far, or are gone.
    fn after_orders(&mut self, donors: impl IntoIterator<Item = DonorId>, then: Continuation) {
        self.after_syncs(donors, [], then);
    }

    /// The same, where `syncing` must have made the forgets on their disks durable too.
    fn after_syncs(
        &mut self,
        donors: impl IntoIterator<Item = DonorId>,
        syncing: impl IntoIterator<Item = DonorId>,
        then: Continuation,
    ) {
        let known = &mut self.catalog.donors;
        if let Some(then) = self.barriers.raise(known, donors, syncing, then) {
            self.proceed(then);
        }
    }

    /// Tells barriers that one of their donors has answered or is gone.
    fn pass_barriers(&mut self, barriers: Vec<BarrierId>) {
        for barrier in barriers {
            if let Some(then) = self.barriers.pass(barrier) {
                self.proceed(then);
            }
        }
    }

    fn proceed(&mut self, then: Continuation) {
        match then {
            Continuation::Reply(call, reply) => self.reply(call, reply),
            Continuation::Announce(put) => self.announce_put(put),
            Continuation::Confirm(write, round) => self.acknowledge_write(*write, round),
            Continuation::Publish(call, items, replaces) => {
                self.publish_put(call, &items, replaces)
            }
            Continuation::Enrol(join) => self.enrol(join),
            Continuation::Introduce(join, round) => self.introduce(join, round),
            Continuation::Admit(join, round) => self.admit(join, round),
            Continuation::Offload(slot, origin) => self.end_offload(slot, origin),
            Continuation::Listed(task, target) => self.confirm_target(task, target),
            Continuation::HandedOver(leave) => self.confirm_handover(leave),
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
        Call::Lookup(it) | Call::AwaitLookup(it) | Call::Stat(it) => Some(&it.keys),
        Call::PutStart(start) => Some(&start.keys),
        Call::Remove(remove) => Some(&remove.keys),
        Call::ClearReplicas(clear) => Some(&clear.keys),
        _ => None,
    }
}
