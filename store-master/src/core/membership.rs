//! Donors joining, answering, and going away.

use std::time::Duration;

use store_protocol::limits::MAX_NAME_BYTES;
use store_protocol::{Ack, Join, Joined, Left, Reason, Reply};
use te_metrics::store::MasterCall;

use super::barriers::Sequel;
use super::donors::DonorId;
use super::ids::Ids;
use super::{CallId, Core, Output, SessionId};

const MAX_DONORS: usize = 1 << 14;

/// Bytes that one donor may lend. All together then fit in 64 bits.
const MAX_CAPACITY: u64 = 1 << 49;

const MAX_ADDRESS_BYTES: usize = 512;

/// How far a master may move its epoch past an earlier master's: 17 s of the clock.
const MAX_EPOCH_STEP: u64 = 1 << 24;

/// How long a store with no donor makes puts wait for one, before it refuses them.
const DONOR_GRACE: Duration = Duration::from_secs(5);

impl Core {
    pub(super) fn join(&mut self, call: CallId, join: Join) {
        let donors = &self.catalog.donors;
        if !(1..=MAX_CAPACITY).contains(&join.memory.len)
            || join.memory.addr.checked_add(join.memory.len).is_none()
            || join.address.len() > MAX_ADDRESS_BYTES
            || join.name.len() > MAX_NAME_BYTES
            || join.seen_epoch == u64::MAX
            || donors.of_session(call.session).is_some()
        {
            let detail =
                "a connection joins once, with a valid name and address and 1 byte to 512 TiB";
            self.tally.count(MasterCall::Join, 1, 1);
            return self.refuse(call, Reason::Malformed, detail);
        }
        if donors.len() == MAX_DONORS {
            self.tally.count(MasterCall::Join, 1, 1);
            return self.refuse(call, Reason::OverLimit, "the store has too many donors");
        }

        for earlier in donors.matching(|donor| donor.site.donor == join.donor) {
            self.expel(earlier, "it joined again");
        }
        if join.seen_epoch > self.ids.epoch() {
            // The clock is behind an earlier master's. The other donors must learn the new epoch
            // before a token from it reaches them, and joining again is how they do.
            // The step comes from the clock, lest two masters that hear of one epoch share the next.
            let step = 1 + self.ids.epoch() % MAX_EPOCH_STEP;
            self.ids = Ids::new(join.seen_epoch.saturating_add(step));
            for other in self.catalog.donors.matching(|_| true) {
                self.expel(other, "the master's epoch moved past an earlier master's");
            }
        }

        self.tally.count(MasterCall::Join, 1, 0);
        tracing::info!(address = ?join.address, bytes = join.memory.len, "a donor joined");
        let donor = self.catalog.donors.insert(call.session, join, self.now);
        self.catalog.donors.orders(donor).wipe = true;
        // Any token so far may belong to a put that had space at these addresses.
        self.catalog.donors.orders(donor).fence_below = Some(self.ids.issue());
        self.puts.retire_tokens();
        self.after_orders([donor], Sequel::Reply(call, Reply::Joined(Joined {})));
    }

    pub(super) fn leave(&mut self, call: CallId) {
        self.drop_donor_of(call.session, "it left");
        self.puts.retire_tokens();
        let fence_below = self.ids.issue();
        self.reply(
            call,
            Reply::Left(Left {
                fence_below,
                lost_objects: 0,
            }),
        );
    }

    pub(super) fn acknowledge(&mut self, session: SessionId, ack: Ack) {
        let Some(donor) = self.catalog.donors.of_session(session) else {
            return;
        };
        match self.catalog.donors[donor].acknowledge(ack, self.now, self.config.guard) {
            Some(barriers) => self.pass(barriers),
            None => self.expel(donor, "it answered out of turn"),
        }
    }

    pub(super) fn send_heartbeats(&mut self) {
        for donor in self.catalog.donors.matching(|_| true) {
            let silent_ticks = &mut self.catalog.donors[donor].silent_ticks;
            *silent_ticks += 1;
            if self.config.tick() * *silent_ticks > self.config.donor_timeout {
                self.expel(donor, "it stopped answering");
            } else {
                self.catalog.donors.orders(donor);
            }
        }
    }

    /// Whether the store has no donor, but is likely to get one soon.
    pub(super) fn awaits_donors(&self) -> bool {
        self.catalog.donors.len() == 0 && self.now < self.roster_shrank_at + DONOR_GRACE
    }

    pub(super) fn drop_donor_of(&mut self, session: SessionId, why: &str) {
        let Some(donor) = self.catalog.donors.of_session(session) else {
            return;
        };
        let address = &self.catalog.donors[donor].site.address;
        tracing::info!(?address, "a donor's copies leave the index: {why}");
        self.tally.count(MasterCall::Leave, 1, 0);
        self.roster_shrank_at = self.now;
        self.catalog.drop_copies_on(donor);
        let barriers = self.catalog.donors.remove(donor);
        self.pass(barriers);
    }

    fn expel(&mut self, donor: DonorId, why: &str) {
        let session = self.catalog.donors[donor].session;
        self.outputs.push(Output::Close(session));
        self.drop_donor_of(session, why);
    }
}
