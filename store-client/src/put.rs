//! A batch put, in rounds of reserve, write and commit.
//!
//! One round is the rule. A key goes into another if the master had no room for it yet, if another
//! put of it was unfinished, or if none of its copies could be written.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use store_protocol::{Id, Keys, Located, Placement, PutStart, Status};
use te_metrics::store::InFlight;
use transport_core::{Operation, Protocol};

use crate::client::{Batch, Shared};
use crate::routes::{Route, Routes};
use crate::transfers::{Landed, Plan, is_donors_fault, is_fence, is_local_fault, is_stall};
use crate::{Buffers, Error, Outcome, PutOptions, Result, Stored};

/// The rounds in which donors may fail a key before its put gives up.
const MAX_STRIKES: u32 = 3;

/// Rounds that settle no key are followed by a pause that grows by this much each time.
const BACKOFF_STEP: Duration = Duration::from_millis(2);

pub(crate) async fn run(
    client: &Shared,
    batch: Batch,
    options: &PutOptions,
) -> Vec<Outcome<Stored>> {
    let (_in_flight, started) = (InFlight::begin(), Instant::now());
    let mut put = Put {
        client,
        keys: batch.keys,
        entries: batch.buffers.into_iter().map(Entry::new).collect(),
        options,
    };
    let failure = match batch.validity.and_then(|()| options.check(put.keys.len())) {
        Err(error) => Some(error),
        Ok(()) => put.run_rounds().await.err(),
    };

    let mut bytes = 0;
    let outcomes = put.entries.into_iter().map(|entry| {
        let unsettled = || {
            Err(failure
                .clone()
                .or(entry.last_failure)
                .unwrap_or(Error::Lapsed))
        };
        let result = entry.result.unwrap_or_else(unsettled);
        if let Ok(Stored::Written { .. }) = result {
            bytes += entry.len as u64;
        }
        let buffers = entry.buffers;
        Outcome { result, buffers }
    });
    let outcomes = outcomes.collect();
    te_metrics::store::record_put(bytes, started.elapsed());
    outcomes
}

struct Put<'a> {
    client: &'a Shared,
    keys: Keys,
    entries: Vec<Entry>,
    options: &'a PutOptions,
}

/// One key of the batch.
struct Entry {
    /// Empty while a transfer has them.
    buffers: Buffers,
    len: usize,
    result: Option<Result<Stored>>,
    /// The transport and the number of the copies written in this round.
    written: Option<(Protocol, u32)>,
    last_failure: Option<Error>,
    strikes: u32,
    /// Whether a donor failed it in this round.
    is_struck: bool,
    /// The donors that have turned its token away.
    fenced_by: Vec<u64>,
}

impl Put<'_> {
    /// Goes on until every key is settled, or none has been for the length of the timeout.
    async fn run_rounds(&mut self) -> Result<()> {
        let mut open: Vec<_> = (0..self.entries.len()).collect();
        let (mut idle_rounds, mut progressed_at) = (0, Instant::now());
        while !open.is_empty() {
            match self.run_round(&open).await {
                Ok(()) | Err(Error::Lapsed) => {}
                Err(error) => return Err(error),
            }
            let before = open.len();
            open.retain(|&at| self.entries[at].result.is_none());
            if open.len() < before {
                (idle_rounds, progressed_at) = (0, Instant::now());
            } else if idle_rounds > 0 && progressed_at.elapsed() > self.client.config.timeout {
                // A single round may use up the time, by waiting for a master or a donor.
                break;
            } else {
                tokio::time::sleep(BACKOFF_STEP * idle_rounds).await;
                idle_rounds += 1;
            }
        }
        Ok(())
    }

    async fn run_round(&mut self, open: &[usize]) -> Result<()> {
        let master = &self.client.master;
        let start = PutStart {
            keys: self.keys.select(open),
            lens: open.iter().map(|&at| self.entries[at].len as u64).collect(),
            replicas: self.options.replicas,
            terms: self.options.terms_for(open),
            avoid: self.client.routes.suspects(),
            may_decline: true,
        };
        let (located, reservation) = master.start_put(start).await?;

        let mut has_reserved = false;
        for (&at, object) in open.iter().zip(&located.objects) {
            let entry = &mut self.entries[at];
            match object.status {
                Status::Done if object.len == entry.len as u64 => has_reserved = true,
                Status::Done => return Err(Error::misfit_answer()),
                Status::Again => {}
                Status::Exists => entry.result = Some(Ok(Stored::Duplicate)),
                Status::Declined => entry.result = Some(Ok(Stored::Evicted)),
                status => entry.result = Some(Err(Error::from_status(status))),
            }
        }
        if !has_reserved {
            return Ok(());
        }

        // A write under no token could not be fenced.
        let token = located.token.ok_or_else(Error::misfit_answer)?;
        let failed = reservation
            .hold_during(self.write(open, &located, token, reservation.patience()))
            .await;
        let statuses = master.end_put(reservation, failed, open.len()).await;
        for (nth, &at) in open.iter().enumerate() {
            let is_stored = statuses.as_ref().is_ok_and(|it| it[nth] == Status::Done);
            self.entries[at].end_round(is_stored);
        }
        statuses.map(drop)
    }

    /// Writes every copy, and returns the placements that failed. A transfer owns its buffers, so
    /// the copies of one object go one after another.
    async fn write(
        &mut self,
        open: &[usize],
        located: &Located,
        token: Id,
        patience: Duration,
    ) -> Vec<Id> {
        let routes = self.client.routes.to(&located.sites);
        let (mut failed, mut silent_donors) = (Vec::new(), HashSet::new());
        for copy in 0.. {
            let mut plan = Plan::new(Operation::Write, &routes);
            let answers =
                |it: &Placement| !silent_donors.contains(&routes[it.site as usize].donor());
            for (&at, object) in open.iter().zip(&located.objects) {
                let entry = &mut self.entries[at];
                match object.placements.get(copy) {
                    Some(placement) if entry.can_write(object.len) && answers(placement) => {
                        plan.add(at, mem::take(&mut entry.buffers), placement, entry.len);
                    }
                    unwritable => failed.extend(unwritable.map(|placement| placement.id)),
                }
            }
            let transfers = plan.launch(self.client, Some(token), patience);
            let land = |route: &Arc<Route>, landed: Landed| {
                if landed.result.as_ref().is_err_and(is_stall) {
                    silent_donors.insert(route.donor());
                }
                failed.extend(landed.result.is_err().then_some(landed.placement));
                self.entries[landed.tag].land(landed, route, &self.client.routes);
            };
            transfers.finish(&self.client.routes, land).await;
            if located
                .objects
                .iter()
                .all(|it| it.placements.len() <= copy + 1)
            {
                break;
            }
        }
        failed
    }
}

impl Entry {
    fn new(buffers: Buffers) -> Self {
        Self {
            len: buffers.total_len(),
            buffers,
            result: None,
            written: None,
            last_failure: None,
            strikes: 0,
            is_struck: false,
            fenced_by: Vec::new(),
        }
    }

    /// Whether the value is worth writing to a placement that was made for `len` bytes.
    fn can_write(&self, len: u64) -> bool {
        self.result.is_none() && len == self.len as u64
    }

    fn land(&mut self, landed: Landed, route: &Arc<Route>, routes: &Routes) {
        self.buffers = landed.buffers;
        match landed.result {
            Ok(protocol) => self.written.get_or_insert((protocol, 0)).1 += 1,
            Err(error) if is_local_fault(&error) => self.result = Some(Err(error.into())),
            Err(error) => {
                // A donor that turns the next token away too may be shut to this master for good,
                // and it stays the emptiest, so the master would go on choosing it.
                if is_fence(&error) && self.fenced_by.contains(&route.donor()) {
                    routes.suspect(route);
                } else if is_fence(&error) {
                    self.fenced_by.push(route.donor());
                }
                // Silence may pass, so only the call's timeout limits those rounds.
                self.is_struck |= is_donors_fault(&error) && !is_stall(&error);
                self.last_failure = Some(error.into());
            }
        }
    }

    fn end_round(&mut self, is_stored: bool) {
        self.strikes += u32::from(mem::take(&mut self.is_struck));
        if let Some((protocol, replicas)) = self.written.take().filter(|_| is_stored) {
            self.result = Some(Ok(Stored::Written { protocol, replicas }));
        } else if self.strikes >= MAX_STRIKES && self.result.is_none() {
            self.result = self.last_failure.take().map(Err);
        }
    }
}
