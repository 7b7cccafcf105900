//! Sends a batch over a transport, and decides what becomes of the requests that come back failed.
//!
//! A refused range may only mean that the peer's regions have changed, and an unreachable peer
//! may have restarted. So the first such failure of a batch refreshes the descriptor, and is then
//! repeated, moved to the next transport, or reported as stale.
//!
//! A batch that the same-host link takes goes there instead, and falls back to the network.

use std::{mem, sync::Arc, time::Duration};

use tokio::time;
use tracing::debug;
use transport_core::provider::Batch;

use super::{regions::RemoteRegions, state::PeerState};
use crate::{Operation, TransferError};

/// How often a batch that waits for a refresh looks whether it was cancelled.
const CANCEL_TICK: Duration = Duration::from_millis(20);
/// The most refreshes of one batch that do not count because they found new keys.
const MAX_REKEYINGS: u8 = 16;

#[derive(Debug, Default)]
struct Attempt {
    transport: usize,
    same_host: SameHost,
    /// How the batch's one refresh went, once it has had it.
    refresh: Option<Result<(), TransferError>>,
    rekeyings: u8,
}

/// What the same-host link has had to do with a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum SameHost {
    #[default]
    Open,
    Taken,
    Failed,
}

pub(super) fn submit(peer: &Arc<PeerState>, batch: Batch) {
    send(peer, batch, Attempt::default());
}

fn send(peer: &Arc<PeerState>, mut batch: Batch, mut attempt: Attempt) {
    attempt.transport = peer.choose_transport(attempt.transport);
    let transport = &peer.transports[attempt.transport];

    let (regions, current) = (peer.regions(), peer.check_current());
    let is_last_word = attempt.refresh.is_some() || current.is_err();
    let mut refused = [(Operation::Read, 0), (Operation::Write, 0)];
    batch.screen(|request| {
        // Only a peer that has answered is known to lack a range.
        let explain = |refusal| {
            attempt
                .refresh
                .clone()
                .and_then(Result::err)
                .unwrap_or(refusal)
        };
        let verdict = (current.clone()).and_then(|()| regions.check(request).map_err(explain));
        refused[request.operation() as usize].1 += u64::from(verdict.is_err() && is_last_word);
        verdict
    });
    for (operation, count) in refused.into_iter().filter(|&(_, count)| count > 0) {
        te_metrics::record_refused(transport.protocol.as_str(), operation.as_str(), count);
    }

    let mut link = &transport.link;
    if attempt.same_host == SameHost::Open
        && let Some(same_host) = peer.same_host_for(&batch, attempt.transport)
    {
        (link, attempt.same_host) = (same_host, SameHost::Taken);
    }
    let owner = peer.clone();
    batch.on_return(move |batch| {
        if batch.is_cancelled() {
            give_up(batch, &TransferError::Cancelled);
        } else if batch.failures().next().is_some() {
            let runtime = owner.shared.runtime.clone();
            runtime.spawn(recover(owner, batch, attempt, regions));
        }
    });
    link.submit(batch);
}

/// The batch's future resolves when this drops it. `known` is what it was sent by.
async fn recover(
    peer: Arc<PeerState>,
    mut batch: Batch,
    attempt: Attempt,
    known: Arc<RemoteRegions>,
) {
    let Attempt {
        transport,
        mut same_host,
        mut refresh,
        mut rekeyings,
    } = attempt;
    let may_ask = refresh.is_none();
    if find(&batch, |error| matches!(error, TransferError::Stale { .. })).is_some() {
        peer.mark_stale();
    } else if let Some(timed_out) = find(&batch, |error| {
        matches!(error, TransferError::TimedOut { .. })
    }) {
        // The caller has waited long enough. What this finds out serves the next batch.
        if may_ask {
            give_up(batch, &timed_out);
            let _ = peer.refresh().await;
        }
        return;
    } else if may_ask && find(&batch, may_be_outdated).is_some() {
        tokio::select! {
            result = peer.refresh() => refresh = Some(result),
            () = cancelled(&batch) => return give_up(batch, &TransferError::Cancelled),
        }
        // The ports of one card come back from a reset one after another, each with new keys.
        if rekeyings < MAX_REKEYINGS && peer.regions().has_other_keys(&known) {
            (refresh, rekeyings) = (None, rekeyings + 1);
        }
    }

    if let Err(stale) = peer.check_current() {
        return batch.revise(|error| match may_be_outdated(error.reason()) {
            true if error.is_outcome_unknown() => *error = stale.clone().with_unknown_outcome(),
            true => *error = stale.clone(),
            false => {}
        });
    }

    let took_same_host = same_host == SameHost::Taken;
    if took_same_host {
        same_host = SameHost::Open;
    }
    let mut next = Attempt {
        transport,
        same_host,
        refresh,
        rekeyings,
    };
    let has_fallback = transport + 1 < peer.transports.len();
    let goes_again = batch.retry(|_, error| match error {
        TransferError::OutOfRange { .. } => may_ask,
        TransferError::Unreachable { .. }
        | TransferError::Unsupported { .. }
        | TransferError::Denied { .. }
            if took_same_host =>
        {
            if mem::replace(&mut next.same_host, SameHost::Failed) != SameHost::Failed {
                debug!(peer = peer.name, "leaving shared memory: {error}");
            }
            true
        }
        TransferError::Unreachable { .. } if has_fallback => {
            next.transport = peer.log_transport(transport + 1, Some(error));
            true
        }
        TransferError::NotRegistered { .. } if has_fallback => {
            next.transport = peer.log_unregistered(transport + 1, error);
            true
        }
        _ => false,
    });
    if goes_again {
        send(&peer, batch, next);
    }
}

/// Ends a batch without a refresh. Its refused ranges may be good, so they fail for `reason`.
fn give_up(mut batch: Batch, reason: &TransferError) {
    batch.revise(|error| {
        if matches!(error, TransferError::OutOfRange { .. }) {
            *error = reason.clone();
        }
    });
}

fn find(batch: &Batch, test: fn(&TransferError) -> bool) -> Option<TransferError> {
    let mut reasons = batch.failures().map(|(_, error)| error.reason());
    reasons.find(|reason| test(reason)).cloned()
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
