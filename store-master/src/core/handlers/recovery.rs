//! A master's start: it rebuilds its index from the donors' manifests, and calls wait for that.

use prost::Message as _;
use store_protocol::{Call, ManifestPage, Reason, ToMaster};

use crate::core::Core;
use crate::core::donors::JoinState;
use crate::core::ids::{CallId, DonorId, SessionId};
use crate::core::inflight::Recovery;

/// The memory of the calls that wait.
const MAX_DEFERRED_BYTES: usize = 256 << 20;

impl Core {
    /// Hands a message back, unless its answer depends on a part of the index that may be missing.
    pub(super) fn defer_during_recovery(
        &mut self,
        session: SessionId,
        message: ToMaster,
    ) -> Option<ToMaster> {
        use Call::{Ack, Fetched, Heartbeat, Join, Leave, Ping, Synced, Usage, WithdrawDisk};
        let Some(recovery) = &mut self.recovery else {
            return Some(message);
        };
        if let None
        | Some(
            Ack(_) | Fetched(_) | Heartbeat(_) | Join(_) | Leave(_) | Ping(_) | Synced(_)
            | Usage(_) | WithdrawDisk(_),
        ) = message.call
        {
            return Some(message);
        }
        let bytes = size_of::<ToMaster>() + message.encoded_len();
        if recovery.deferred_bytes + bytes <= MAX_DEFERRED_BYTES {
            recovery.deferred_bytes += bytes;
            recovery.deferred.push((session, message));
        } else {
            let id = message.id;
            let detail = "too many calls are waiting for the master to rebuild its index";
            self.refuse(CallId { session, id }, Reason::OverLimit, detail);
        }
        None
    }

    /// Serves the calls that wait, if no more manifests are worth waiting for.
    pub(super) fn end_recovery_if_due(&mut self) {
        let (now, wait) = (self.now, self.config.recovery_wait);
        if self.roster.recovery.is_listening() && now >= wait {
            self.settle_roster();
        }
        let is_due = |recovery: &mut Recovery| {
            let is_reporting = || {
                let mut donors = self.catalog.donors.iter();
                donors.any(|(_, it)| it.is_reporting() && !it.is_parked())
            };
            // A move to a later epoch sends away the donors that have come, for a moment.
            let are_all_here = self.catalog.donors.iter().all(|(_, it)| it.is_readable());
            (self.roster.recovery.have_all_reported() && are_all_here)
                || now >= recovery.last_page_at + wait
                || (now >= wait && !is_reporting())
        };
        if let Some(Recovery { deferred, .. }) = self.recovery.take_if(is_due) {
            let (objects, donors) = (self.usage().objects, self.usage().donors);
            tracing::info!(objects, donors, "the index is ready");
            for (session, ToMaster { id, call }) in deferred {
                self.dispatch(CallId { session, id }, call);
            }
        }
    }

    /// Asks for the manifest, two pages at a time so that donor and master work side by side.
    pub(super) fn request_manifest(&mut self, id: DonorId) {
        let donor = &mut self.catalog.donors[id];
        let away_since = self.roster.members.away_since(donor);
        let has_disk = donor.has_disk();
        if let JoinState::Reporting(report) = &mut donor.state {
            report.is_requested = true;
        }
        self.roster.note_turnover();
        let stream = self.catalog.donors.stream(id);
        match away_since {
            Some(era) => self.latest_return = self.latest_return.max(era),
            None => stream.orders(0).wipe = true,
        }
        if has_disk {
            // A power cut could bring back what it has just forgotten, and so does not report.
            stream.require_sync();
        }
        stream.orders(0).report = true;
        stream.start_message();
        stream.orders(0).report = true;
        self.note_progress();
    }

    pub(super) fn take_page(&mut self, donor: DonorId, page: ManifestPage) {
        let reporter = &self.catalog.donors[donor];
        if !reporter.report().is_some_and(|it| it.is_requested) {
            return;
        }
        let id = reporter.site.donor;
        let outdated = self.roster.members.find_outdated(reporter, &page.copies);
        self.note_progress();
        for (copy, is_outdated) in page.copies.into_iter().zip(outdated) {
            if !self.catalog.donors[donor].has_room_for(&copy) {
                return self.expel(donor, "its manifest lists more than its memory");
            }
            let key = self.catalog.key_of(&copy);
            let key_hash = key.map_or(0, |key| self.catalog.index.hash(key));
            let is_kept = key.is_some_and(|key| {
                self.catalog.donors[donor].is_sound(&copy)
                    && !is_outdated
                    && self.catalog.adopt(donor, key, &copy, self.now)
            });
            if !is_kept {
                let donors = &mut self.catalog.donors;
                donors.forget_placement(donor, copy.placement, copy.is_on_disk, key_hash);
            }
        }
        if !page.is_last {
            self.catalog.donors.stream(donor).orders(0).report = true;
        } else if self.catalog.donors[donor].end_report() {
            self.catalog.donors.set_state(donor, JoinState::Enrolling);
            self.roster.recovery.note_report(id);
            self.enrol_once_caught_up(donor);
        } else {
            self.expel(donor, "its manifest lists the same space twice");
        }
    }

    fn note_progress(&mut self) {
        if let Some(recovery) = &mut self.recovery {
            recovery.last_page_at = self.now;
        }
    }
}
