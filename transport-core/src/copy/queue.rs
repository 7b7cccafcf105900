use std::{num::NonZero, sync::Arc};

use tokio::sync::oneshot;

use super::{CopyList, workers::Workers};
use crate::{Error, Result};

/// Where copies are made. Each list takes one thread, so submit several to use several.
#[derive(Clone, Debug)]
pub struct CopyQueue(pub(super) Arc<Workers>);

impl CopyQueue {
    /// A good length for a list within the host: long beside a wake-up, and short beside a cache.
    pub const HOST_LIST_LEN: usize = 1 << 20;
    /// A good length for a list of a device, which costs three calls to its driver.
    pub const DEVICE_LIST_LEN: usize = 8 << 20;

    /// A queue that copies within the host on up to `threads` threads, started as they are needed.
    pub fn new(threads: NonZero<usize>) -> Self {
        Self(Arc::new(Workers::new("kvferry-copy", threads.get(), None)))
    }

    /// Starts the copies. `done` runs on a queue's thread once none of them is running, so it must
    /// not block.
    pub fn submit(&self, mut list: CopyList, done: impl FnOnce(Result<()>) + Send + 'static) {
        let part = list.pop();
        let device = part.as_ref().and_then(|part| part.device());
        let queue = self.clone();
        device.map_or(self, |it| it.copies()).0.spawn(move || {
            match part.map_or(Ok(()), |part| part.copy()) {
                Ok(()) if !list.is_empty() => queue.submit(list, done),
                result => done(result),
            }
        });
    }

    /// Makes the copies, and gives `retained` back with their result. A
    /// [brief](CopyList::is_brief) list is copied on this thread.
    ///
    /// If this future is dropped the copies go on, and `retained` is dropped when they have ended.
    pub async fn copy<H: Send + 'static>(
        &self,
        list: CopyList,
        retained: H,
    ) -> Result<(H, Result<()>)> {
        if list.is_brief() {
            return Ok((retained, list.wait()));
        }
        let (sender, ended) = oneshot::channel();
        self.submit(list, |result| drop(sender.send((retained, result))));
        ended.await.map_err(|_| Error::Closed)
    }
}
