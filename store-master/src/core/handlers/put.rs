//! A put: wait for room, reserve, announce to the writer, commit on the donors, publish.
//!
//! As a rule the donors are told of the copies along with the writer, whose seals then stand in for
//! the commit. An upsert, a put with a failed write, and one that gets no seals wait for a commit.

use store_protocol::limits::{MAX_KEY_BYTES, MAX_PREFERRED, MAX_REPLICAS, MAX_SOFT_PIN};
use store_protocol::{Keys, PutEnd, PutParams, PutStart, Reason, Reply, Status, micros};
use te_metrics::store::MasterCall;

use super::upsert::is_sound_inheritance;
use crate::core::Core;
use crate::core::catalog::Catalog;
use crate::core::ids::{CallId, DonorId, SessionId};
use crate::core::inflight::{Continuation, Reservation, Write, WrittenKey};
use crate::core::objects::Item;
use crate::core::policy::Demand;

/// Donors that one put may ask to avoid.
const MAX_AVOIDED: usize = 1 << 10;

impl Core {
    pub(super) fn start_put(&mut self, put: CallId, start: PutStart, has_waited: bool) {
        if !is_well_formed(&start) {
            let detail = "a put needs a length for each key, and options within their limits";
            return self.refuse(put, Reason::Malformed, detail);
        }
        if !self.puts.reserved.admits(put) {
            let detail = "too many puts are open, or this call's id is in use";
            return self.refuse(put, Reason::OverLimit, detail);
        }

        if !self.catalog.is_expiring {
            self.catalog.expire_leases_and_pins(self.now);
        }
        if let Some(reply) = self.tell_inheritance(put, &start) {
            return self.reply(put, reply);
        }
        let (items, supersedes) = self.reserve_batch(put.session, &start, has_waited);
        self.offload_for(&items);
        if !items.is_empty() && items.iter().all(|item| *item == Err(Status::Again)) {
            return self.wait_to_put(put, start);
        }
        let harmless = [Status::Exists, Status::Again, Status::Declined];
        self.count(MasterCall::PutStart, &items, &harmless);
        let refused = items.iter().filter(|&&it| it == Err(Status::NoSpace));
        self.counters.count_shortages(0, refused.count() as u64);
        if items.iter().all(Item::is_err) {
            return self.reply(put, Reply::Located(self.catalog.locate(&items, self.now)));
        }

        // No byte may be overwritten while a manifest still gives it to another object.
        let mut owing = self.catalog.donors_of(&items);
        owing.retain(|&donor| self.catalog.donors[donor].stream.lists_retired_copies());
        let reservation = Reservation {
            items,
            token: None,
            replaces: start.params.is_some_and(|it| it.replace),
            supersedes,
            seals: None,
            is_published: false,
        };
        self.puts.reserved.insert(put, reservation, self.now);
        self.after_orders(owing, Continuation::Announce(put));
    }

    pub(super) fn announce_put(&mut self, put: CallId) {
        let reservation = self.puts.reserved.get_mut(put);
        let Some(reservation) = reservation.filter(|it| it.token.is_none()) else {
            return;
        };
        let token = self.puts.tokens.entry(put.session);
        reservation.token = Some(*token.or_insert_with(|| self.catalog.ids.issue()));
        let mut located = self.catalog.locate(&reservation.items, self.now);
        located.token = reservation.token;
        // Publishing takes an old value away, so the new one must be safe by then.
        if !reservation.replaces && !reservation.supersedes {
            reservation.seals = (self.catalog).prepare(&reservation.items, &mut located, self.now);
        }
        self.reply(put, Reply::Located(located));
    }

    pub(super) fn end_put(&mut self, call: CallId, PutEnd { put, mut failed }: PutEnd) {
        let put = call.sibling(put);
        let is_writing = |it: &mut Reservation| it.token.is_some() && !it.is_published;
        let is_writing = self.puts.reserved.get_mut(put).is_some_and(is_writing);
        let reservation = is_writing.then(|| self.puts.reserved.remove(put));
        let Some(reservation) = reservation.flatten() else {
            return self.refuse_end(call);
        };
        let (items, token) = (reservation.items, reservation.token);

        for (donor, seal) in reservation.seals.into_iter().flatten() {
            self.catalog.donors[donor].stream.seals.clear(seal);
        }
        if !failed.is_empty() {
            failed.sort_unstable();
            self.puts.retire_token(put.session, token);
            for &slot in items.iter().flatten() {
                self.catalog
                    .give_up(slot, token, |id| failed.binary_search(&id).is_ok());
            }
        }
        let catalog = &mut self.catalog;
        for &slot in items.iter().flatten() {
            for replica in &catalog.index[slot].replicas {
                let commit = catalog.commit_of(slot, replica, self.now);
                catalog.donors.stream(replica.donor).commit(commit);
            }
        }
        let donors = catalog.donors_of(&items);
        let then = Continuation::Publish(call, items, reservation.replaces);
        self.after_orders(donors, then);
    }

    /// Publishes a put that its writer is sealing. A seal means nothing to a donor that was never
    /// told of the put, so that is all there is to wait for.
    pub(super) fn end_sealing_put(&mut self, call: CallId, put: CallId) {
        let Some(Reservation {
            items,
            seals: Some(seals),
            is_published: is_published @ false,
            ..
        }) = self.puts.reserved.get_mut(put)
        else {
            return self.refuse_end(call);
        };
        *is_published = true;
        let mut unprepared = Vec::new();
        for &(donor, seal) in &*seals {
            let stream = &mut self.catalog.donors[donor].stream;
            stream.seals.confirm(seal);
            unprepared.extend((!stream.has_prepared(seal)).then_some(donor));
        }
        let then = Continuation::Publish(call, std::mem::take(items), false);
        self.puts.renew(put, self.now);
        self.after_orders(unprepared, then);
    }

    fn refuse_end(&mut self, call: CallId) {
        self.counters.count(MasterCall::PutEnd, 1, 1);
        self.refuse(call, Reason::Revoked, "the put holds no reservation");
    }

    /// Ends the reservation of a published put, whose seals have all landed.
    pub(super) fn free_seals(&mut self, put: CallId) {
        let reserved = &mut self.puts.reserved;
        if reserved.get_mut(put).is_some_and(|it| it.is_published) {
            let seals = reserved.remove(put).and_then(|it| it.seals);
            for (donor, seal) in seals.into_iter().flatten() {
                self.catalog.donors[donor].stream.seals.clear_landed(seal);
            }
        }
    }

    pub(super) fn publish_put(&mut self, call: CallId, items: &[Item], replaces: bool) {
        let reserved = items.iter().flatten().count() as u64;
        let publish = |item: &Item| item.and_then(|slot| self.catalog.publish(slot, self.now));
        let items: Vec<_> = items.iter().map(publish).collect();
        let stored: Vec<_> = items.iter().flatten().copied().collect();
        self.counters
            .count(MasterCall::PutEnd, reserved, reserved - stored.len() as u64);
        for &slot in &stored {
            let len = self.catalog.index[slot].len;
            self.counters.count_value(len);
            self.meter.count_put(len);
            if let Demand::Missed(cause) =
                std::mem::take(&mut self.catalog.policy.mark(slot).demand)
            {
                self.count_missed(self.catalog.index.tenant_of(slot), cause, 1);
            }
            self.repair_later(slot);
            self.hand_over_later(slot);
        }
        let Catalog { index, tenants, .. } = &self.catalog;
        let written = |&slot| WrittenKey::new(index.hashed(index.key_of(slot)), tenants);
        let keys = stored.iter().map(written).collect();
        self.confirm_write(Write::of(call, &items, keys, replaces));
    }

    /// No put may go on with space on a donor that might neither fence its last writer nor commit.
    pub(super) fn drop_unfinished_copies_on(&mut self, donor: DonorId) {
        let reserved = self.puts.reserved.iter().flat_map(|it| &it.items);
        for &slot in reserved.chain(self.barriers.unpublished()).flatten() {
            self.catalog.drop_unfinished_copy(slot, donor);
        }
        for seals in self.puts.reserved.iter_mut().flat_map(|it| &mut it.seals) {
            seals.retain(|it| it.0 != donor);
        }
    }

    /// Frees a put's keys now, and its space once its writer can no longer reach that.
    pub(super) fn revoke_put(&mut self, put: CallId) {
        self.puts.waiting.retain(|it| it.call != put);
        if let Some(reservation) = self.puts.reserved.remove(put) {
            let Reservation {
                items,
                token,
                seals,
                ..
            } = reservation;
            self.puts.retire_token(put.session, token);
            if let Some((seals, token)) = seals.zip(token) {
                for (donor, seal) in seals {
                    self.catalog.donors.stream(donor).revoke_seal(seal, token);
                }
                (items.iter().flatten()).for_each(|&it| self.catalog.forget_prepared(it));
            }
            if reservation.is_published {
                return;
            }
            let reserved = items.iter().flatten().count() as u64;
            self.counters.count(MasterCall::PutRevoke, reserved, 0);
            for slot in items.into_iter().flatten() {
                self.catalog.give_up(slot, token, |_| true);
                self.catalog.retire(slot);
            }
        }
    }

    pub(super) fn revoke_puts_of(&mut self, session: SessionId) {
        self.puts.waiting.retain(|it| it.call.session != session);
        for put in self.puts.reserved.of_session(session) {
            self.revoke_put(put);
        }
        self.puts.tokens.remove(&session);
    }

    pub(super) fn expire_reservations(&mut self) {
        for put in self.puts.reserved.expired(self.now) {
            if self.puts.is_announced(put) == Some(false) {
                self.refuse(put, Reason::Revoked, "a donor was too slow to make room");
            }
            self.revoke_put(put);
        }
    }
}

fn is_well_formed(start: &PutStart) -> bool {
    let keys = start.keys.len();
    let are_ids = |ids: &Keys| ids.len() == keys && ids.iter().all(|it| it.len() <= MAX_KEY_BYTES);
    let are_sound = |params: &PutParams| {
        params.prefer.len() <= MAX_PREFERRED
            && params.soft_pin_micros <= Some(micros(MAX_SOFT_PIN))
            && is_sound_inheritance(params)
            && params.groups.as_ref().is_none_or(are_ids)
    };
    start.lens.len() == keys
        && start.avoid.len() <= MAX_AVOIDED
        && (1..=MAX_REPLICAS).contains(&start.replicas)
        && start.params.as_deref().is_none_or(are_sound)
}
