//! What may take long to free, and so is freed outside the core.

#[derive(Default)]
pub(crate) struct Garbage(Vec<Box<dyn Send>>);

impl Garbage {
    pub(crate) fn push(&mut self, item: impl Send + 'static) {
        self.0.push(Box::new(item));
    }

    pub(crate) fn take(&mut self) -> Option<Self> {
        (!self.0.is_empty()).then(|| std::mem::take(self))
    }
}
