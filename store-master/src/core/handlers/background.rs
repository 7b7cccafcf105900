//! Work that grows with the index, done in short steps between calls.

use smallvec::SmallVec;
use store_protocol::{Left, Miss, Reply};

use crate::core::Core;
use crate::core::ids::{CallId, Slot};
use crate::core::objects::{Phase, Replica, STEP_SLOTS, TenantId};
use crate::core::tables::Garbage;

/// The objects that one step evicts.
const STEP_EVICTIONS: usize = 256;

impl Core {
    /// Whether an [`Event::Background`](crate::core::Event::Background) would find something to do.
    pub fn has_background_work(&self) -> bool {
        !self.is_deposed
            && (self.catalog.is_expiring
                || self.catalog.donors.left_behind.has_backlog()
                || self.purged_to.is_some()
                || self.catalog.needs_review()
                || self.is_trimming
                || !self.overdrawn.is_empty()
                || self.may_hand_over()
                || self.may_repair()
                || self.may_run_tasks())
    }

    /// What the caller is to drop where that holds up no call. The next tick drops it otherwise.
    pub(crate) fn take_garbage(&mut self) -> Option<impl Send + use<>> {
        let garbage = [&mut self.catalog.garbage, &mut self.roster.members.garbage];
        Some(garbage.map(Garbage::take)).filter(|it| it.iter().any(Option::is_some))
    }

    pub(super) fn work_in_background(&mut self) {
        // Beside the rest, which a steady stream of lookups would otherwise starve.
        if self.catalog.is_expiring {
            self.catalog.expire_leases_and_pins(self.now);
        }
        if self.catalog.donors.left_behind.has_backlog() {
            (self.catalog.donors.left_behind).catch_up(STEP_SLOTS as usize);
        } else if let Some(from) = self.purged_to {
            self.purge(from);
        } else if self.catalog.needs_review() {
            self.catalog.review_some();
        } else if self.may_hand_over() {
            self.hand_over();
        } else if self.may_repair() {
            self.repair();
        } else if self.is_trimming {
            self.trim();
        } else if let Some(tenant) = self.overdrawn.pop() {
            self.trim_tenant(tenant);
        } else if self.may_run_tasks() {
            self.run_tasks();
        }
    }

    /// Takes the copies of expelled donors out of the index, and at its end those donors.
    fn purge(&mut self, from: u32) {
        let (slots, next) = self.catalog.index.slots(from, STEP_SLOTS);
        slots.into_iter().for_each(|slot| self.purge_object(slot));
        self.purged_to = next;
        if next.is_none() {
            for donor in self.catalog.donors.matching(|it| it.is_expelled()) {
                if let Some(leaving) = self.catalog.donors[donor].leaving.take() {
                    self.answer_leave(leaving.call, leaving.lost_objects);
                }
                self.catalog.remove_donor(donor);
            }
            self.repairs.schedule(self.now);
        }
    }

    fn purge_object(&mut self, slot: Slot) {
        let catalog = &mut self.catalog;
        let replicas = catalog.index[slot].replicas.iter();
        let lost = replicas.filter(|it| catalog.donors[it.donor].is_expelled());
        let lost: SmallVec<[_; 4]> = lost.map(|it| (it.donor, it.is_on_disk())).collect();
        if lost.is_empty() {
            return;
        }
        let is_lost = |copy: &Replica| lost.iter().any(|&(donor, _)| donor == copy.donor);
        catalog.edit_replicas(slot, |all| all.retain(|it| !is_lost(it)));
        let key_hash = catalog.index.hash_of(slot);
        catalog.donors.left_behind.insert(key_hash);
        let object = &catalog.index[slot];
        if object.replicas.is_empty() && object.phase == Phase::Live {
            catalog.discard(slot, Miss::Lost);
            // What is on a disk comes back with that.
            if lost.iter().any(|&(_, is_on_disk)| is_on_disk) {
                return;
            }
            for (donor, _) in lost {
                if let Some(leaving) = &mut catalog.donors[donor].leaving {
                    leaving.lost_objects += 1;
                }
            }
        }
    }

    pub(super) fn answer_leave(&mut self, leave: CallId, lost_objects: u64) {
        self.puts.retire_tokens();
        let left = Left {
            fence_below: self.catalog.ids.issue(),
            lost_objects,
        };
        self.reply(leave, Reply::Left(left));
    }

    pub(super) fn check_limits(&mut self) {
        // What is being handed over counts twice.
        if !self.handovers.is_empty() {
            return;
        }
        self.overdrawn = self.catalog.tenants.overdrawn();
        if let Some(watermark) = self.config.watermark {
            self.is_trimming |= self.is_fuller_than(watermark.high);
        }
    }

    fn trim(&mut self) {
        let low = self.config.watermark.map_or(1.0, |it| it.high - it.ratio);
        self.is_trimming = (0..STEP_EVICTIONS)
            .all(|_| self.is_fuller_than(low) && self.catalog.shed_cheapest(self.now));
    }

    fn trim_tenant(&mut self, tenant: TenantId) {
        let catalog = &mut self.catalog;
        let step =
            |_| catalog.tenants[tenant].is_overdrawn() && catalog.shed_from(self.now, tenant);
        if (0..STEP_EVICTIONS).all(step) {
            self.overdrawn.push(tenant);
        }
    }

    fn is_fuller_than(&self, share: f64) -> bool {
        let usage = self.usage();
        usage.used_bytes as f64 > usage.capacity_bytes as f64 * share
    }
}
