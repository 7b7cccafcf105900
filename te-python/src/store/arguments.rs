//! The keys, addresses and options of a call, in forms that need no GIL.

use std::{ops::Range, slice, sync::Arc, time::Duration};

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBytes, PyString},
};
use store_client::{Pin, PutOptions, Result};

use super::{codes::invalid, connection::Call};

/// A batch's keys, packed so that none costs an allocation. Clones share them.
#[derive(Clone, Debug)]
pub(super) struct Keys(Arc<Packed>);

#[derive(Debug, Default)]
struct Packed {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Keys {
    pub(super) fn len(&self) -> usize {
        self.0.ends.len()
    }

    pub(super) fn get(&self, at: usize) -> &[u8] {
        let start = at.checked_sub(1).map_or(0, |before| self.0.ends[before]);
        &self.0.bytes[start..self.0.ends[at]]
    }

    pub(super) fn to_vec(&self) -> Vec<&[u8]> {
        (0..self.len()).map(|at| self.get(at)).collect()
    }
}

impl<'py> FromPyObject<'_, 'py> for Keys {
    type Error = PyErr;

    fn extract(keys: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let keys: Vec<Bound<'py, PyAny>> = keys.extract()?;
        let mut packed = Packed::default();
        packed.ends.reserve(keys.len());
        for key in &keys {
            packed.bytes.extend_from_slice(bytes_of(key)?);
            packed.ends.push(packed.bytes.len());
        }
        Ok(Self(Arc::new(packed)))
    }
}

fn bytes_of<'a>(key: &'a Bound<'_, PyAny>) -> PyResult<&'a [u8]> {
    if let Ok(text) = key.cast::<PyString>() {
        return Ok(text.to_str()?.as_bytes());
    }
    match key.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.as_bytes()),
        Err(_) => Err(PyTypeError::new_err(format!(
            "a key is str or bytes, not {}",
            key.get_type().name()?
        ))),
    }
}

/// The addresses and the sizes of each key's buffers.
#[derive(Debug)]
pub(super) enum Ranges {
    One(Vec<u64>, Vec<usize>),
    Many(Vec<Vec<u64>>, Vec<Vec<usize>>),
}

impl Ranges {
    /// Fails unless each of `keys` keys has its addresses, and a size for each.
    pub(super) fn check(&self, keys: usize) -> Result<()> {
        match self {
            Self::One(addrs, sizes) => check_count(keys, [addrs.len(), sizes.len()]),
            Self::Many(addrs, sizes) => {
                check_count(keys, [addrs.len(), sizes.len()])?;
                check_shape(addrs, sizes)
            }
        }
    }

    /// The `(address, size)` pairs of the key at `at`.
    pub(super) fn of(&self, at: usize) -> impl Iterator<Item = (u64, usize)> {
        let (addrs, sizes) = match self {
            Self::One(addrs, sizes) => (slice::from_ref(&addrs[at]), slice::from_ref(&sizes[at])),
            Self::Many(addrs, sizes) => (&addrs[at][..], &sizes[at][..]),
        };
        addrs.iter().copied().zip(sizes.iter().copied())
    }
}

/// A `ReplicateConfig`, as `put_options` flattens it.
#[derive(Debug, FromPyObject)]
pub(super) struct PutSettings {
    replicas: u32,
    replace: bool,
    hard_pin: bool,
    /// Absent to keep the pin of a value that is replaced.
    soft_pin: Option<bool>,
    soft_pin_ms: Option<u64>,
    prefer: Vec<String>,
    /// Whether the writer's own segment and host come after those.
    same_node: bool,
    groups: Option<Keys>,
    /// Why no put can be made like this.
    refusal: Option<String>,
}

impl PutSettings {
    pub(super) fn check(&self, keys: usize) -> Result<()> {
        match &self.refusal {
            Some(reason) => Err(invalid(reason)),
            None => check_count(keys, self.groups.as_ref().map(Keys::len)),
        }
    }

    /// The options for the keys at `positions` of a batch that passed the [check](Self::check).
    pub(super) fn options(&self, call: &Call, positions: Range<usize>) -> PutOptions {
        let segment = &call.connection.segment;
        let own = || {
            [
                segment.own(),
                call.client().engine().address().host().into(),
            ]
        };
        let own = self.same_node.then(own).into_iter().flatten();
        let prefer = (self.prefer.iter().flat_map(|name| segment.preferred(name))).chain(own);
        let mut options = (PutOptions::default().replicas(self.replicas))
            .replace(self.replace)
            .prefer(prefer);
        if let Some(groups) = &self.groups {
            options = options.groups(positions.map(|at| groups.get(at)));
        }
        match (self.hard_pin, self.soft_pin) {
            (true, _) => options.pin(Pin::Hard),
            (_, Some(true)) => options.pin(Pin::Soft(self.soft_pin_ms.map(Duration::from_millis))),
            (_, Some(false)) => options.pin(Pin::None),
            (_, None) => options,
        }
    }
}

/// Fails unless each of the `lists` is as long as that of the keys.
pub(super) fn check_count(keys: usize, lists: impl IntoIterator<Item = usize>) -> Result<()> {
    match lists.into_iter().find(|&len| len != keys) {
        Some(len) => Err(invalid(format!(
            "there are {keys} keys, but a list beside them has {len} items"
        ))),
        None => Ok(()),
    }
}

/// Fails unless each key has as many `others` as addresses.
pub(super) fn check_shape<T>(addrs: &[Vec<u64>], others: &[Vec<T>]) -> Result<()> {
    match (addrs.iter().zip(others)).position(|(addrs, others)| addrs.len() != others.len()) {
        Some(at) => Err(invalid(format!(
            "the key at index {at} has {} addresses, but {} items in a list beside them",
            addrs[at].len(),
            others[at].len()
        ))),
        None => Ok(()),
    }
}
