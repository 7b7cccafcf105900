//! Runs a [`Put`] against the master and the donors.

use std::mem;
use std::sync::Arc;

use futures::StreamExt;
use store_protocol::{Call, Reply};
use te_metrics::store::InFlight;
use transport_core::Operation;

use super::Driver;
use crate::batch::Batch;
use crate::core::{Action, HoldTiming, Put};
use crate::donors::TransferPlan;
use crate::shared::Shared;
use crate::{Buffers, Error, Outcome, PutOptions, Result, Stored};

pub(crate) async fn run(
    client: &Arc<Shared>,
    batch: Batch,
    options: &PutOptions,
) -> Vec<Outcome<Stored>> {
    let (_in_flight, driver) = (InFlight::begin(), Driver::new(client.clone()));
    let (started, timeout, mut values) = (driver.now(), client.config.timeout, batch.buffers);
    let len = |value: &Buffers| batch.validity.clone().map(|()| value.total_len());
    let mut put = Put::new(
        started,
        batch.keys,
        values.iter().map(len),
        options,
        timeout,
    );
    drive(&mut put, driver, &mut values).await;

    let mut bytes = 0;
    let outcomes = put.into_results().zip(values).map(|(result, buffers)| {
        if let Ok(Stored::Written { .. }) = result {
            bytes += buffers.total_len() as u64;
        }
        Outcome { result, buffers }
    });
    let outcomes = outcomes.collect();
    te_metrics::store::record_put(bytes, client.master.now() - started);
    outcomes
}

/// A value's buffers are empty while a transfer has them.
async fn drive(put: &mut Put, mut driver: Driver, values: &mut [Buffers]) {
    // The values that have several copies, each with the position of its key.
    let mut shared = Vec::<(usize, Arc<Buffers>)>::new();
    loop {
        match put.poll_action(driver.now(), || driver.client.routes.unhealthy()) {
            Action::Call(call) => {
                for (key, value) in shared.drain(..) {
                    values[key] = Arc::into_inner(value).unwrap_or_default();
                }
                let reply = match call {
                    Call::Publish(_) => publish(put, &mut driver, call).await,
                    _ => driver.call(call).await,
                };
                put.handle_reply(driver.now(), reply);
            }
            Action::Transfer => {
                driver.routes = driver.client.routes.to(put.sites());
                let mut plan = TransferPlan::new(Operation::Write, &driver.routes);
                let writes = put.poll_transfers(&driver.client.routes.unhealthy());
                for copies in writes.chunk_by(|a, b| a.key == b.key) {
                    let (key, value) = (copies[0].key, mem::take(&mut values[copies[0].key]));
                    if let &[write] = copies {
                        plan.add(write, value);
                    } else {
                        let value = Arc::new(value);
                        copies.iter().for_each(|&it| plan.add_shared(it, &value));
                        shared.push((key, value));
                    }
                }
                driver.transfers = driver.submit(plan);
            }
            Action::Wait(until) => {
                if let Some(results) = driver.wait(until).await {
                    let (now, site) = (driver.now(), results.site);
                    results.for_each(|key, buffers, result| {
                        values[key] = buffers;
                        put.handle_transfer(now, key, site, result);
                    });
                }
            }
            Action::Renew => driver.renew(),
            Action::Release => driver.release(),
            Action::MarkUnhealthy(site, health) => driver.mark_unhealthy(site, health),
            Action::Finish => return,
        }
    }
}

/// Writes the put's seals while the master publishes it, and ends its reservation.
async fn publish(put: &mut Put, driver: &mut Driver, call: Call) -> Result<(Reply, HoldTiming)> {
    let mut plan = TransferPlan::new(Operation::Write, &driver.routes);
    if let Ok(source) = driver.client.seal().await {
        put.seals().for_each(|seal| plan.add_seal(seal, source));
    }
    let mut seals = driver.submit(plan);
    let reservation = driver.handle.take().ok_or(Error::Lapsed)?;
    let (reply, handle) = driver.client.master.end_put(&reservation, call).await?;
    while let Some(results) = seals.next().await {
        results.for_each(|_, _, result| put.handle_seal(result));
    }
    // Otherwise it is released, and so its token fenced: a seal may yet land.
    if put.is_sealed() {
        reservation.end_sealed();
    }
    Ok((reply, handle.hold))
}
