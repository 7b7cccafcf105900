use std::sync::Arc;

use super::Batch;
use crate::{Link, Result, SegmentDescriptor};

/// `link`, which gets each batch only once the default streams of the batch's devices have done
/// what they held when it was submitted. Every transport opens its links through this.
pub fn behind_default_streams(link: impl Link) -> Arc<dyn Link> {
    Arc::new(Ordered(Arc::new(link)))
}

#[derive(Debug)]
struct Ordered<L>(Arc<L>);

impl<L: Link> Link for Ordered<L> {
    fn submit(&self, mut batch: Batch) {
        let Some(queue) = batch.unordered.pop() else {
            return self.0.submit(batch);
        };
        let (link, completion) = (Self(self.0.clone()), batch.completion.clone());
        let go_on = move |passed: Result<()>| {
            let Err(error) = passed else {
                return link.submit(batch);
            };
            // Requests that had failed before may yet be tried again.
            batch.unordered.push(queue);
            batch.screen(|_| Err(error.clone()));
            link.0.submit(batch);
        };
        queue.after_default_stream(move || completion.is_cancelled(), go_on);
    }

    fn takes(&self, batch: &Batch) -> bool {
        self.0.takes(batch)
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        self.0.update(descriptor);
    }

    fn health(&self) -> Result<()> {
        self.0.health()
    }
}
