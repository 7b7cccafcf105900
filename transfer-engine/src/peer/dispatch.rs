//! Sends a batch down a route, and decides what becomes of the requests that come back failed.
//!
//! A refused range may only mean that the peer's regions have changed, and an unreachable peer
//! may have restarted. So the first such failure of a batch refreshes the descriptor, and is then
//! repeated, moved to the next transport, or reported as stale.

use std::{sync::Arc, time::Duration};

use tokio::time;
use transport_core::provider::Batch;

use super::contact::Contact;
use crate::{Operation, TransferError};

/// How often a batch that waits for a refresh looks whether it was cancelled.
const CANCEL_TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default)]
struct Attempt {
    route: usize,
    has_refreshed: bool,
}

pub(super) fn submit(contact: &Arc<Contact>, batch: Batch) {
    send(contact, batch, Attempt::default());
}

fn send(contact: &Arc<Contact>, mut batch: Batch, mut attempt: Attempt) {
    attempt.route = contact.choose_route(attempt.route);
    let route = &contact.routes[attempt.route];

    let (view, alive) = (contact.view(), contact.check_alive());
    let is_last_word = attempt.has_refreshed || alive.is_err();
    let mut refused = [(Operation::Read, 0), (Operation::Write, 0)];
    batch.screen(|request| {
        let verdict = alive.clone().and_then(|()| view.check(request));
        refused[request.operation() as usize].1 += u64::from(verdict.is_err() && is_last_word);
        verdict
    });
    for (operation, count) in refused.into_iter().filter(|&(_, count)| count > 0) {
        te_metrics::record_refused(route.protocol.as_str(), operation.as_str(), count);
    }

    let owner = contact.clone();
    batch.on_return(move |batch| {
        if !batch.is_cancelled() && batch.failures().next().is_some() {
            let runtime = owner.peers.runtime.clone();
            runtime.spawn(recover(owner, batch, attempt));
        }
    });
    route.link.submit(batch);
}

/// The batch's future resolves when this drops it.
async fn recover(contact: Arc<Contact>, mut batch: Batch, attempt: Attempt) {
    let any = |batch: &Batch, test: fn(&TransferError) -> bool| {
        batch.failures().any(|(_, error)| test(error.reason()))
    };
    if any(&batch, |error| matches!(error, TransferError::Stale { .. })) {
        contact.mark_stale();
    } else if any(&batch, |error| {
        matches!(error, TransferError::TimedOut { .. })
    }) {
        // The caller has waited long enough. What this finds out serves the next batch.
        drop(batch);
        return contact.refresh().await;
    } else if !attempt.has_refreshed && any(&batch, may_be_outdated) {
        tokio::select! {
            () = contact.refresh() => {}
            () = cancelled(&batch) => return,
        }
    }

    if let Err(stale) = contact.check_alive() {
        return batch.revise(|error| match may_be_outdated(error.reason()) {
            true if error.is_outcome_unknown() => *error = stale.clone().with_unknown_outcome(),
            true => *error = stale.clone(),
            false => {}
        });
    }

    let mut next = Attempt {
        has_refreshed: true,
        ..attempt
    };
    let has_fallback = attempt.route + 1 < contact.routes.len();
    let goes_again = batch.retry(|_, error| match error {
        TransferError::OutOfRange { .. } => !attempt.has_refreshed,
        TransferError::Unreachable { .. } | TransferError::NotRegistered { .. } if has_fallback => {
            next.route = contact.log_route(attempt.route + 1, Some(error));
            true
        }
        _ => false,
    });
    if goes_again {
        send(&contact, batch, next);
    }
}

fn may_be_outdated(error: &TransferError) -> bool {
    matches!(
        error,
        TransferError::OutOfRange { .. } | TransferError::Unreachable { .. }
    )
}

async fn cancelled(batch: &Batch) {
    while !batch.is_cancelled() {
        time::sleep(CANCEL_TICK).await;
    }
}
