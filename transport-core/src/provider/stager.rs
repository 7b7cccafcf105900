//! Carrying batches with device memory over a link that moves only host bytes.

use std::{fmt, iter, sync::Arc};

use super::{Batch, BatchLimit, InFlight, Run, SubBatch, SubBatches, Window};
use crate::{Buffer, Error, Outcome, Protocol, Request, Result, copy::DeviceQueue};

/// The most stages that one link holds: enough to keep 8 connections busy while as many are copied.
const STAGES: usize = 16;
/// A batch gets a stage for each so many bytes, up to that number.
const BYTES_PER_STAGE: usize = 4 << 20;

/// Gathers the pieces of a batch in stages, a sub-batch at a time, and sends those in its place.
/// So what is contiguous in the peer travels as one, however many buffers it has here.
pub struct Stager {
    protocol: Protocol,
    send: Box<dyn Fn(InFlight) + Send + Sync>,
    batch_limit: BatchLimit,
    window: Window,
}

impl Stager {
    /// A stager whose batches of host memory go to `send`.
    pub fn new(protocol: Protocol, send: impl Fn(InFlight) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            protocol,
            send: Box::new(send),
            batch_limit: BatchLimit::default(),
            window: Window::new(STAGES),
        })
    }

    /// The tasks that carry `batch` through the stages of `queue`. Dropping them fails it.
    pub fn carry(
        self: &Arc<Self>,
        batch: InFlight,
        queue: &'static DeviceQueue,
    ) -> impl Iterator<Item = impl Future<Output = ()> + Send + use<>> {
        let tasks = batch.len().div_ceil(BYTES_PER_STAGE).min(STAGES);
        let work = self.batch_limit.admit(batch).into_iter();
        let work = work.flat_map(move |work| iter::repeat_n(work, tasks));
        work.map(move |work| {
            let stager = self.clone();
            async move {
                while let Some(_permit) = stager.window.enter(&work).await {
                    if let Err(error) = stager.carry_next(&work, queue).await {
                        work.abort(error);
                    }
                }
            }
        })
    }

    async fn carry_next(&self, work: &SubBatches, queue: &'static DeviceQueue) -> Result<()> {
        let mut stage = queue.take_stage()?;
        if let Some(mut sub_batch) = work.next(stage.len()) {
            (sub_batch, stage) = sub_batch.fill_stage(stage, queue.copies()).await?;
            stage = self.exchange(work, &mut sub_batch, stage).await;
            stage = sub_batch.drain_stage(stage, queue.copies()).await?;
        }
        queue.return_stage(stage);
        Ok(())
    }

    /// Moves `sub_batch` between `stage` and the peer, and fails the runs that do not land.
    async fn exchange(
        &self,
        work: &SubBatches,
        sub_batch: &mut SubBatch,
        mut rest: Buffer,
    ) -> Buffer {
        let mut stage = rest.split_to(0);
        let request = |run: &Run| Request::new(run.operation, rest.split_to(run.len), run.remote);
        let (batch, mut transfer) = Batch::new(sub_batch.runs().map(request).collect());
        sub_batch.set_in_doubt(true);
        // The metrics count the batch that this one stands for.
        (self.send)(batch.start(self.protocol, |_, _, _, _, _, _| {}));
        let outcomes = tokio::select! {
            outcomes = &mut transfer => outcomes,
            () = work.batch().cancelled() => {
                transfer.cancel();
                transfer.await
            }
        };

        // Each error says for itself whether its outcome is known.
        sub_batch.set_in_doubt(false);
        let mut results = outcomes.iter().map(Outcome::result);
        sub_batch.screen(|_| (results.next().expect("a run is a request")).map_err(Error::clone));
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.result().err());
        if let Some(error) = errors.find(|error| is_peers_failure(error)) {
            self.window.fail(work, error);
        }
        for piece in outcomes.into_iter().map(Outcome::into_buffer).chain([rest]) {
            stage.join(piece).expect("they were cut in this order");
        }
        stage
    }
}

impl fmt::Debug for Stager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stager({})", self.protocol)
    }
}

fn is_peers_failure(error: &Error) -> bool {
    !matches!(error.reason(), Error::OutOfRange { .. } | Error::Cancelled)
}
