//! Carrying batches with device memory over a link that moves only host bytes.

use std::{fmt, iter, sync::Arc};

use super::{Backlog, Batch, InFlight, Run, Turn, Turns, Window};
use crate::{Buffer, Error, Outcome, Protocol, Request, Result, copy::DeviceQueue};

/// The most stages that one link holds: enough to keep 8 connections busy while as many are copied.
const STAGES: usize = 16;
/// A batch gets a stage for each so many bytes, up to that number.
const BYTES_PER_STAGE: usize = 4 << 20;

/// Gathers the pieces of a batch in stages, a turn at a time, and sends those in its place. So
/// what is contiguous in the peer travels as one, however many buffers it has here.
pub struct Relay {
    protocol: Protocol,
    send: Box<dyn Fn(InFlight) + Send + Sync>,
    backlog: Backlog,
    window: Window,
}

impl Relay {
    /// A relay whose batches of host memory go to `send`.
    pub fn new(protocol: Protocol, send: impl Fn(InFlight) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            protocol,
            send: Box::new(send),
            backlog: Backlog::default(),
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
        let turns = self.backlog.admit(batch).into_iter();
        let turns = turns.flat_map(move |turns| iter::repeat_n(turns, tasks));
        turns.map(move |turns| {
            let relay = self.clone();
            async move {
                while let Some(_place) = relay.window.enter(&turns).await {
                    if let Err(error) = relay.take_turn(&turns, queue).await {
                        turns.abort(error);
                    }
                }
            }
        })
    }

    async fn take_turn(&self, turns: &Turns, queue: &'static DeviceQueue) -> Result<()> {
        let mut stage = queue.take_stage()?;
        if let Some(mut turn) = turns.next(stage.len()) {
            (turn, stage) = turn.load(stage, queue.copies()).await?;
            stage = self.exchange(turns, &mut turn, stage).await;
            stage = turn.unload(stage, queue.copies()).await?;
        }
        queue.return_stage(stage);
        Ok(())
    }

    /// Moves the runs of `turn` between `stage` and the peer, and fails those that do not land.
    async fn exchange(&self, turns: &Turns, turn: &mut Turn, mut rest: Buffer) -> Buffer {
        let mut stage = rest.split_to(0);
        let request = |run: &Run| Request::new(run.operation, rest.split_to(run.len), run.remote);
        let (batch, mut transfer) = Batch::new(turn.runs().map(request).collect());
        turn.set_at_large(true);
        // The metrics count the batch that this one stands for.
        (self.send)(batch.start(self.protocol, |_, _, _, _, _, _| {}));
        let outcomes = tokio::select! {
            outcomes = &mut transfer => outcomes,
            () = turns.batch().cancelled() => {
                transfer.cancel();
                transfer.await
            }
        };

        // Each error says for itself whether its outcome is known.
        turn.set_at_large(false);
        let mut results = outcomes.iter().map(Outcome::result);
        turn.screen(|_| (results.next().expect("a run is a request")).map_err(Error::clone));
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.result().err());
        if let Some(error) = errors.find(|error| is_peers_failure(error)) {
            self.window.fail(turns, error);
        }
        for piece in outcomes.into_iter().map(Outcome::into_buffer).chain([rest]) {
            stage.join(piece).expect("they were cut in this order");
        }
        stage
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Relay({})", self.protocol)
    }
}

fn is_peers_failure(error: &Error) -> bool {
    !matches!(error.reason(), Error::OutOfRange { .. } | Error::Cancelled)
}
