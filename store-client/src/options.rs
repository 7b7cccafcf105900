use std::iter;
use std::time::Duration;

use store_protocol::limits::{MAX_PREFERRED, MAX_REPLICAS, MAX_SOFT_PIN};
use store_protocol::{Inheritance, Keys, Pinning, PutParams, micros};

use crate::{Error, Result};

/// How to store a batch.
#[derive(Clone, Debug)]
pub struct PutOptions {
    pub(crate) replicas: u32,
    params: PutParams,
    has_overlong_group: bool,
}

/// How an object is kept from eviction. No pin keeps it from a remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pin {
    /// It is not.
    None,
    /// It is evicted last, for this long from its put (at most 24 h) or else for the master's
    /// default. Reads do not extend that.
    Soft(Option<Duration>),
    /// It is never evicted.
    Hard,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            replicas: 1,
            params: PutParams::default(),
            has_overlong_group: false,
        }
    }
}

impl PutOptions {
    /// Asks for 1 to 16 copies, each on another donor. With fewer donors, fewer are made.
    #[must_use]
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = replicas;
        self
    }

    /// Gives a key that has a value the new one, leased or not. A get meanwhile returns one of the
    /// two whole, or an error.
    ///
    /// The old value stays until the new one is complete, unless there is no room for both.
    #[must_use]
    pub fn replace(mut self, replace: bool) -> Self {
        self.params.replace = replace;
        self
    }

    /// Pins the objects. Without this call, a value that [replaces](Self::replace) another keeps
    /// that one's pin and a new key has none; [`Pin::None`] takes an existing pin away.
    #[must_use]
    pub fn pin(mut self, pin: Pin) -> Self {
        let (pinning, length) = match pin {
            Pin::None => (Pinning::Unpinned, None),
            Pin::Soft(length) => (Pinning::Soft, length),
            Pin::Hard => (Pinning::Hard, None),
        };
        self.params.set_pinning(pinning);
        self.params.soft_pin_micros = length.map(micros);
        self
    }

    /// Names up to 64 segments to place copies on, best first. A segment has the name of its
    /// donor's engine. One that is unknown, or is full while another has free room, is passed over.
    #[must_use]
    pub fn prefer(mut self, segments: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = segments.into_iter().map(|name| name.as_ref().to_owned());
        self.params.prefer = names.collect();
        self
    }

    /// Names a group for each key of the batch; an empty id means none. The members of a group
    /// are leased together and evicted together. Without this call, a value that
    /// [replaces](Self::replace) another keeps that one's group.
    #[must_use]
    pub fn groups(mut self, ids: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        self.has_overlong_group = false;
        let ids = ids.into_iter().inspect(|id| {
            self.has_overlong_group |= !id.as_ref().is_empty() && !Keys::is_valid(id.as_ref());
        });
        self.params.groups = Some(ids.collect());
        self
    }

    /// Whether these suit a batch of `keys` keys.
    pub(crate) fn check(&self, keys: usize) -> Result<()> {
        let groups = self.params.groups.as_ref();
        if !(1..=MAX_REPLICAS).contains(&self.replicas) {
            Err(Error::InvalidReplicas)
        } else if self.params.soft_pin_micros > Some(micros(MAX_SOFT_PIN)) {
            Err(Error::InvalidPin)
        } else if self.params.prefer.len() > MAX_PREFERRED {
            Err(Error::TooManyPreferred)
        } else if self.has_overlong_group || groups.is_some_and(|ids| ids.len() != keys) {
            Err(Error::InvalidGroups)
        } else {
            Ok(())
        }
    }

    pub(crate) fn replaces(&self) -> bool {
        self.params.replace
    }

    /// The options for the keys at `positions`, which must ascend.
    pub(crate) fn select(&self, positions: &[usize]) -> Self {
        let mut options = self.clone();
        options.params.groups = self.params.groups.as_ref().map(|ids| ids.select(positions));
        options
    }

    /// The length of each key's group id, and then zeros without end.
    pub(crate) fn group_lens(&self) -> impl Iterator<Item = usize> {
        let ids = self.params.groups.iter().flat_map(Keys::iter);
        ids.map(<[u8]>::len).chain(iter::repeat(0))
    }

    /// The parameters for the keys at `positions`, unless the put is a plain one.
    pub(crate) fn params_for(
        &self,
        positions: &[usize],
        inherited: Vec<Inheritance>,
    ) -> Option<Box<PutParams>> {
        (self.params != PutParams::default()).then(|| {
            Box::new(PutParams {
                groups: self.params.groups.as_ref().map(|ids| ids.select(positions)),
                prefer: self.params.prefer.clone(),
                inherited,
                ..self.params
            })
        })
    }
}

/// How to remove objects.
#[derive(Clone, Debug, Default)]
pub struct RemoveOptions {
    pub(crate) force: bool,
}

impl RemoveOptions {
    /// Removes leased objects too. Gets that are under way still give the right bytes or an error.
    #[must_use]
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }
}
