//! Handles of the objects that belong to a context. The objects last as long as the process.

use std::sync::RwLock;

use crate::*;

pub(crate) struct Handles<T: 'static> {
    /// Tables start far apart, so that a handle of the wrong kind is refused.
    first: usize,
    /// Each with the index of its device.
    objects: RwLock<Vec<(usize, &'static T)>>,
}

impl<T> Handles<T> {
    pub(crate) const fn starting_at(first: usize) -> Self {
        let objects = RwLock::new(Vec::new());
        Self { first, objects }
    }

    pub(crate) fn add(&self, object: T) -> Result<usize, Status> {
        let owner = device::current()?.index;
        let mut objects = self.objects.write().unwrap();
        objects.push((owner, Box::leak(Box::new(object))));
        Ok(self.first + objects.len() - 1)
    }

    /// The object must be one of the current context.
    pub(crate) fn get(&self, handle: usize) -> Result<&'static T, Status> {
        let objects = self.objects.read().unwrap();
        let index = handle.wrapping_sub(self.first);
        let (owner, object) = *objects.get(index).ok_or(INVALID_HANDLE)?;
        require(owner == device::current()?.index, INVALID_CONTEXT)?;
        Ok(object)
    }
}
