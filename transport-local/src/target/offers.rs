//! What peers may reach, and which copies are under way there.

use std::{collections::HashMap, ops::Range, os::fd::BorrowedFd};

use parking_lot::Mutex;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use transport_core::{
    BufferDescriptor, Error, Fence, LinkToken, Operation, Region, Result,
    copy::DeviceQueue,
    provider::{FencedTokens, RegionTable},
};

use crate::lease::Grant;

#[derive(Debug, Default)]
pub(crate) struct Offers(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    regions: RegionTable<Offer>,
    fenced: FencedTokens,
    copies_by_token: HashMap<LinkToken, TaskTracker>,
}

#[derive(Debug)]
struct Offer {
    /// If peers may map the region.
    grant: Option<Grant>,
    copies: TaskTracker,
}

/// The right to copy some ranges once. Fencing and unregistering wait until it is dropped.
#[derive(Debug)]
pub(crate) struct Permit {
    ranges: Vec<Option<(Region, TaskTrackerToken)>>,
    _of_token: Option<TaskTrackerToken>,
}

impl Offers {
    pub(crate) fn add(&self, regions: &[Region]) -> Result<()> {
        let entry = |region: &Region| {
            let grant = is_mappable(region).then(Grant::new).transpose();
            let grant = grant.map_err(|cause| Error::io("offer shared memory", cause))?;
            let copies = TaskTracker::new();
            Ok((region.clone(), Offer { grant, copies }))
        };
        let entries = regions.iter().map(entry).collect::<Result<Vec<_>>>()?;
        self.0.lock().regions.insert(entries)
    }

    /// Once this has returned nothing lands in `regions`, and no read that ends later succeeds.
    pub(crate) async fn withdraw(&self, regions: &[Region]) -> Result<()> {
        let offers = self.0.lock().regions.remove(regions)?;
        let withdraw = |Offer { grant, copies }: Offer| {
            grant.into_iter().for_each(Grant::withdraw);
            copies
        };
        wait_for(offers.into_iter().map(withdraw).collect()).await;
        Ok(())
    }

    /// Once this has returned, nothing lands under the tokens that `fence` names.
    pub(crate) async fn fence(&self, fence: Fence) {
        let under_way = {
            let state = &mut *self.0.lock();
            state.fenced.add(fence);
            let by_token = state.copies_by_token.iter();
            let fenced = by_token.filter(|(token, _)| state.fenced.contains(Some(**token)));
            fenced.map(|(_, copies)| copies.clone()).collect()
        };
        wait_for(under_way).await;
    }

    pub(crate) fn clear(&self) {
        self.0.lock().regions = RegionTable::default();
    }

    /// All that is offered, and the part of it that can be mapped.
    pub(crate) fn describe(&self) -> (Vec<BufferDescriptor>, Vec<Range<u64>>) {
        let state = self.0.lock();
        let entries = state.regions.by_age();
        let regions = || entries.iter().map(|(region, _)| region);
        let mappable = regions().filter(|region| is_mappable(region));
        (
            regions().filter_map(BufferDescriptor::of).collect(),
            mappable.map(addresses).collect(),
        )
    }

    /// Shows `hand_over` the memory and the lease of the region at `wanted`, if it can be mapped.
    pub(super) fn with_files<T>(
        &self,
        wanted: &Range<u64>,
        hand_over: impl FnOnce(Option<[BorrowedFd<'_>; 2]>) -> T,
    ) -> T {
        let state = self.0.lock();
        let found = state.regions.containing(wanted.start, 1);
        let found = found.filter(|(region, _)| addresses(region) == *wanted);
        hand_over(found.and_then(|(region, offer)| {
            Some([region.shared_file()?, offer.grant.as_ref()?.readers_end()])
        }))
    }

    /// The queue of the device that has the offered address `addr`.
    pub(super) fn queue_at(&self, addr: u64) -> Option<&'static DeviceQueue> {
        let state = self.0.lock();
        let (region, _) = state.regions.containing(addr, 1)?;
        region
            .queue()
            .filter(|_| region.access().allows(Operation::Read))
    }

    /// `None` if `token` is fenced.
    pub(crate) fn admit(
        &self,
        token: Option<LinkToken>,
        operation: Operation,
        ranges: impl Iterator<Item = (u64, usize)>,
    ) -> Option<Permit> {
        let state = &mut *self.0.lock();
        if state.fenced.contains(token) {
            return None;
        }
        let admit = |(addr, len): (u64, usize)| {
            let (region, offer) = state.regions.containing(addr, len as u64)?;
            (region.access().allows(operation)).then(|| (region.clone(), offer.copies.token()))
        };
        let by_token = &mut state.copies_by_token;
        by_token.retain(|other, copies| Some(*other) == token || !copies.is_empty());
        Some(Permit {
            ranges: ranges.map(admit).collect(),
            _of_token: token.map(|token| by_token.entry(token).or_default().token()),
        })
    }
}

impl Permit {
    /// For each range, the region that holds all of it and allows the operation, if one does.
    pub(crate) fn regions(&self) -> impl Iterator<Item = Option<&Region>> {
        self.ranges.iter().map(|range| Some(&range.as_ref()?.0))
    }
}

async fn wait_for(trackers: Vec<TaskTracker>) {
    for copies in trackers {
        copies.close();
        copies.wait().await;
    }
}

fn is_mappable(region: &Region) -> bool {
    region.shared_file().is_some() && region.access().allows(Operation::Read)
}

fn addresses(region: &Region) -> Range<u64> {
    region.addr()..region.addr() + region.len() as u64
}
