use std::{future::poll_fn, sync::Arc};

use tokio::net::TcpStream;
use transport_core::{
    Outcome, Protocol, Request,
    provider::{Batch, Slicer},
};

use super::{
    pipeline::{Pipeline, ReplyError},
    stripe::StripeCursor,
};
use crate::{
    vectored::{Gather, Scatter},
    wire::Version,
};

/// Sends `requests` and takes replies until the stream ends. After a refusal, it also stands in for
/// the next connection.
pub async fn exchange(stream: TcpStream, requests: Vec<Request>, is_v2: bool) -> Vec<Outcome> {
    let (batch, outcomes) = Batch::new(requests);
    let batch = batch.start(Protocol::Tcp, te_metrics::record_batch);
    let (len, depth) = (batch.len(), Arc::default());
    let mut pipeline = Pipeline::new(if is_v2 { Version::V2 } else { Version::V1 }, is_v2);
    pipeline.push(StripeCursor::new(batch, Slicer::default(), len, depth));
    loop {
        send(&mut pipeline, &stream).await;
        let received = poll_fn(|cx| {
            let (skip, pipeline, stray) = (pipeline.received_len(), &mut pipeline, &mut [0]);
            Scatter::poll_receive(&stream, cx, skip, move |vectors| {
                Pipeline::scatter(pipeline, vectors, stray)
            })
        });
        match received.await.map(|len| pipeline.handle_received(len)) {
            Ok(Ok(_) | Err(ReplyError::Refused)) => {}
            Ok(Err(ReplyError::Garbled(_))) | Err(_) => break,
        }
    }
    drop(pipeline);
    outcomes.await
}

async fn send(pipeline: &mut Pipeline, stream: &TcpStream) {
    while pipeline.has_output() {
        let (skip, frames) = (pipeline.sent_len(), &*pipeline);
        let sent = poll_fn(|cx| Gather::poll_send(stream, cx, skip, |it| frames.gather(it)));
        let Ok(len) = sent.await else { return };
        pipeline.handle_sent(len);
    }
}
