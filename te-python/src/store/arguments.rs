//! The keys, addresses and options of a call, in forms that need no GIL.

use std::{
    slice,
    sync::{Arc, Once},
    time::Duration,
};

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBytes, PyString},
};
use store_client::{Error, Pin, PutOptions, Result, embedded::EmbeddedStore};
use transfer_engine::TransferError;

/// A list for each key.
pub(super) type Lists<T> = Vec<Vec<T>>;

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
    Many(Lists<u64>, Lists<usize>),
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

/// The fields of Python's class of this name.
#[derive(Debug, FromPyObject)]
pub(super) struct ReplicateConfig {
    replica_num: u32,
    preferred_segment: String,
    preferred_segments: Vec<String>,
    group_ids: Option<Keys>,
    with_hard_pin: bool,
    soft_pin_action: u8,
    soft_pin_ttl_ms: Option<u64>,
    data_type: u8,
    prefer_alloc_in_same_node: bool,
    dfs_replica_num: u64,
    nof_replica_num: u64,
}

/// The settings of a put, and whether it replaces.
#[derive(Debug, FromPyObject)]
pub(super) struct PutSettings(pub(super) Option<ReplicateConfig>, pub(super) bool);

impl PutSettings {
    /// The options for a batch of `keys` keys.
    pub(super) fn options(self, store: &EmbeddedStore, keys: usize) -> Result<PutOptions> {
        const ENABLE: u8 = 1;
        const DISABLE: u8 = 2;
        let mut options = PutOptions::default().replace(self.1);
        let Some(config) = self.0 else {
            return Ok(options);
        };
        if config.data_type != 0 {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!("data_type has no effect: all objects are stored alike")
            });
        }
        let soft_pin = config.soft_pin_ttl_ms.map(Duration::from_millis);
        if soft_pin.is_some() && config.soft_pin_action != ENABLE {
            return Err(invalid("soft_pin_ttl_ms needs a soft_pin_action of ENABLE"));
        } else if config.dfs_replica_num > 0 || config.nof_replica_num > 0 {
            return Err(invalid(
                "dfs_replica_num and nof_replica_num must be 0, since there are no such copies; \
                 raise replica_num, or give the donors a disk",
            ));
        }
        if let Some(groups) = config.group_ids {
            check_count(keys, [groups.len()])?;
            options = options.groups(groups.to_vec());
        }
        let names = std::iter::once(&config.preferred_segment).chain(&config.preferred_segments);
        let named = (names.filter(|it| !it.is_empty())).flat_map(|it| store.name.preferred(it));
        let own = config
            .prefer_alloc_in_same_node
            .then(|| store.own_and_host());
        let options =
            (options.replicas(config.replica_num)).prefer(named.chain(own.into_iter().flatten()));
        Ok(match config.soft_pin_action {
            _ if config.with_hard_pin => options.pin(Pin::Hard),
            ENABLE => options.pin(Pin::Soft(soft_pin)),
            DISABLE => options.pin(Pin::None),
            _ => options,
        })
    }
}

/// The caller's mistake.
pub(super) fn invalid(reason: impl Into<String>) -> Error {
    TransferError::Invalid(reason.into()).into()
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
