use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{self, Instant, Interval, MissedTickBehavior},
};
use tracing::debug;
use transport_core::Error;

use super::{
    dial::{Connection, Dialer},
    pipeline::{Pipeline, ReplyError},
    stripe::StripeCursor,
};
use crate::{
    greeting::ConnectionId,
    socket,
    vectored::{Gather, POLL_BUDGET, Scatter},
};

/// How often a lane that has work looks at its deadline and for cancelled batches.
const TICK: Duration = Duration::from_millis(20);
/// How many connections in a row may break on one frame before the lane's work fails.
const MAX_TRIES: u32 = 3;

/// The task behind one connection of a link. It connects when it has work, and again after a break.
#[derive(Debug)]
pub(super) struct Lane {
    dialer: Arc<Dialer>,
    inbox: mpsc::UnboundedReceiver<StripeCursor>,
    pipeline: Pipeline,
    timeout: Duration,
    tick: Interval,
    last_progress: Instant,
    /// The last connection, until the peer has confirmed that it is gone.
    unfenced: Option<ConnectionId>,
    failed_tries: u32,
}

/// Why a lane stopped dialling, or using its connection.
#[derive(Debug)]
enum Stop {
    /// No work is left that needs a connection.
    Finished,
    TimedOut,
    Broken(io::Error),
    BadReply(ReplyError),
}

impl Lane {
    pub(super) async fn run(
        dialer: Arc<Dialer>,
        inbox: mpsc::UnboundedReceiver<StripeCursor>,
        timeout: Duration,
    ) {
        let mut tick = time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut lane = Self {
            pipeline: Pipeline::new(dialer.version, dialer.is_kvferry()),
            dialer,
            inbox,
            timeout,
            tick,
            last_progress: Instant::now(),
            unfenced: None,
            failed_tries: 0,
        };
        while lane.has_work().await {
            if let Some(connection) = lane.connect().await {
                lane.carry(connection).await;
            }
        }
    }

    async fn has_work(&mut self) -> bool {
        if self.pipeline.is_idle() {
            let Some(cursor) = self.inbox.recv().await else {
                return false;
            };
            self.pipeline.push(cursor);
        }
        true
    }

    async fn connect(&mut self) -> Option<Connection> {
        let dialer = self.dialer.clone();
        let mut dial = pin!(dialer.dial(self.unfenced));
        let dialled = poll_fn(|cx| match dial.as_mut().poll(cx) {
            Poll::Ready(dialled) => Poll::Ready(dialled.map_err(Stop::Broken)),
            Poll::Pending => self.poll_while_dialling(cx).map(Err),
        });
        match dialled.await {
            Ok(answer) => {
                self.unfenced = None;
                self.pipeline.rewind();
                return answer.inspect_err(|refusal| self.fail_all(refusal)).ok();
            }
            Err(Stop::Broken(cause)) => self.fail_all(&dialer.unreachable(cause)),
            Err(Stop::TimedOut) => self.fail_all(&dialer.timed_out(self.timeout)),
            Err(Stop::Finished | Stop::BadReply(_)) => self.pipeline.rewind(),
        }
        None
    }

    async fn carry(&mut self, Connection { stream, id }: Connection) {
        let stop = loop {
            match poll_fn(|cx| self.poll_io(&stream, cx)).await {
                Ok(()) => tokio::task::yield_now().await,
                Err(stop) => break stop,
            }
        };
        match stop {
            Stop::Finished => return,
            Stop::BadReply(ReplyError::Refused) => {}
            Stop::BadReply(ReplyError::Garbled(reason)) => {
                self.fail_all(&self.dialer.misbehaved(reason))
            }
            Stop::TimedOut => self.fail_all(&self.dialer.timed_out(self.timeout)),
            Stop::Broken(cause) => {
                let error = self.dialer.unreachable(cause);
                debug!(%error, "a connection broke");
                self.failed_tries += u32::from(!self.pipeline.is_idle());
                if self.failed_tries >= MAX_TRIES {
                    self.fail_all(&error);
                } else if id.is_none() {
                    self.pipeline.fail_writes_in_doubt(&error);
                }
            }
        }
        self.unfenced = id;
        socket::abort(stream);
    }

    /// Moves bytes both ways, and is ready once other tasks should have the thread.
    fn poll_io(&mut self, stream: &TcpStream, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        let mut moved = 0;
        while moved < POLL_BUDGET {
            let has_ended = self.poll_inbox(cx).is_ready();
            // Receiving goes first: a refusal explains the broken pipe that follows it.
            let received = self.poll_receive(stream, cx)?;
            let sent = self.poll_send(stream, cx)?;
            if has_ended && self.pipeline.is_idle() {
                return Poll::Ready(Err(Stop::Finished));
            }
            if received.is_pending() && sent.is_pending() {
                return self.poll_deadline(cx).map(Err);
            }
            for len in [received, sent] {
                if let Poll::Ready(len) = len {
                    moved += len;
                }
            }
        }
        match self.poll_deadline(cx) {
            Poll::Ready(stop) => Poll::Ready(Err(stop)),
            Poll::Pending => Poll::Ready(Ok(())),
        }
    }

    fn poll_send(&mut self, stream: &TcpStream, cx: &mut Context<'_>) -> Poll<Result<usize, Stop>> {
        if !self.pipeline.has_output() {
            return Poll::Pending;
        }
        let pipeline = &self.pipeline;
        let sent = Gather::poll_send(stream, cx, pipeline.sent_len(), |it| pipeline.gather(it));
        let len = ready!(sent).map_err(Stop::Broken)?;
        self.pipeline.handle_sent(len);
        Poll::Ready(Ok(len))
    }

    fn poll_receive(
        &mut self,
        stream: &TcpStream,
        cx: &mut Context<'_>,
    ) -> Poll<Result<usize, Stop>> {
        let (pipeline, stray) = (&mut self.pipeline, &mut [0]);
        let skip = pipeline.received_len();
        let received = Scatter::poll_receive(stream, cx, skip, move |vectors| {
            Pipeline::scatter(pipeline, vectors, stray)
        });
        let len = ready!(received).map_err(Stop::Broken)?;
        if self.pipeline.handle_received(len).map_err(Stop::BadReply)? > 0 {
            self.failed_tries = 0;
        }
        Poll::Ready(Ok(len))
    }

    /// What goes on while dialling, which is given up if all the work is cancelled.
    fn poll_while_dialling(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        let _ = self.poll_inbox(cx);
        match self.poll_deadline(cx) {
            Poll::Pending if self.pipeline.is_idle() => Poll::Ready(Stop::Finished),
            polled => polled,
        }
    }

    /// Takes in new work, and is ready once no more can come.
    fn poll_inbox(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(cursor) = ready!(self.inbox.poll_recv(cx)) {
            self.pipeline.push(cursor);
        }
        Poll::Ready(())
    }

    /// Lets go of cancelled batches, and is ready once the peer has been silent for too long.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        while !self.pipeline.is_idle() {
            ready!(self.tick.poll_tick(cx));
            self.pipeline.drop_cancelled();
            if self.pipeline.take_progress() {
                self.last_progress = Instant::now();
            } else if self.last_progress.elapsed() >= self.timeout {
                return Poll::Ready(Stop::TimedOut);
            }
        }
        Poll::Pending
    }

    fn fail_all(&mut self, error: &Error) {
        self.failed_tries = 0;
        self.pipeline.fail_all(error);
    }
}
