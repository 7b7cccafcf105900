//! Donors' memory, and the one-sided transfers that reach it piece by piece.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{self, Range};
use std::time::Duration;

use store_protocol::{Extent, Id, Site};

use crate::oracle::WriteId;
use crate::world::{Event, Input, Node, World, ms};
use crate::{Checked, Seen, Violation};

/// Where every donor's memory starts, so that an address for one life fits the next.
pub(crate) const BASE: u64 = 0x1000;

const TRANSFER_TIMEOUT: Duration = ms(4000);

/// A byte that knows which write it is from, and its place there. `None` was never written.
pub(crate) type Byte = Option<(WriteId, usize)>;

pub(crate) type TransferId = usize;

pub(crate) struct Engines {
    engines: Vec<Engine>,
    pub(crate) transfers: Vec<Transfer>,
}

#[derive(Default)]
pub(crate) struct Engine {
    /// Zero while the process is down.
    pub(crate) incarnation: u64,
    /// Empty while none is lent.
    pub(crate) memory: Vec<Byte>,
    pub(crate) floor: Id,
    pub(crate) fenced: BTreeSet<Id>,
    /// The places of the bytes of each copy in the donor's manifest.
    pub(crate) listed: BTreeMap<Id, Vec<usize>>,
}

pub(crate) struct Transfer {
    pub(crate) placement: Id,
    pub(crate) donor: u64,
    engine: usize,
    incarnation: u64,
    places: Vec<usize>,
    motion: Motion,
    pub(crate) bytes: Vec<Byte>,
    unlanded: usize,
    /// Stops what lands in its owner's memory. Nothing recalls a write.
    pub(crate) has_ended: bool,
}

pub(crate) enum Motion {
    Read,
    Write { write: WriteId, token: Id },
    Fetch { engine: usize, into: Vec<usize> },
}

#[derive(Debug)]
pub(crate) struct Piece(TransferId, Range<usize>);

/// Where in a donor's memory the `len` bytes of a copy lie.
pub(crate) fn places(extents: &[Extent], len: u64) -> Vec<usize> {
    let addresses = extents.iter().flat_map(|it| it.addr..it.addr + it.len);
    let places = addresses.map(|address| (address - BASE) as usize);
    places.take(len as usize).collect()
}

impl Engines {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            engines: (0..count).map(|_| Engine::default()).collect(),
            transfers: Vec::new(),
        }
    }
}

impl Engine {
    pub(crate) fn crash(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.memory.len() - self.listed.values().map(Vec::len).sum::<usize>()
    }

    /// Adds a copy to the manifest.
    pub(crate) fn list(&mut self, placement: Id, write: WriteId, places: Vec<usize>) -> Checked {
        let found: Vec<_> = places.iter().map(|&place| self.memory[place]).collect();
        if !is_whole(&found, write) {
            let detail = format!("{placement:?} of write {write} is committed over {found:?}");
            return Err(Violation::FalseManifest(detail));
        }
        self.listed.insert(placement, places);
        Ok(())
    }

    pub(crate) fn store(&mut self, place: usize, byte: Byte) -> Checked {
        if std::mem::replace(&mut self.memory[place], byte) != byte
            && let Some((placement, _)) = self.listed.iter().find(|it| it.1.contains(&place))
        {
            let detail = format!("{byte:?} lands in {placement:?}");
            return Err(Violation::FalseManifest(detail));
        }
        Ok(())
    }
}

pub(crate) fn is_whole(bytes: &[Byte], write: WriteId) -> bool {
    let mut bytes = bytes.iter().enumerate();
    bytes.all(|(offset, &byte)| byte == Some((write, offset)))
}

impl Transfer {
    pub(crate) fn has_landed(&self) -> bool {
        self.unlanded == 0
    }
}

impl World {
    /// Starts a transfer, whose end is told to `owner`.
    pub(crate) fn launch(
        &mut self,
        owner: Node,
        site: &Site,
        placement: Id,
        places: Vec<usize>,
        motion: Motion,
    ) -> TransferId {
        let (id, len) = (self.engines.transfers.len(), places.len());
        let engine = site.name.parse().expect("a donor is named by its number");
        self.engines.transfers.push(Transfer {
            placement,
            donor: site.donor,
            engine,
            incarnation: site.incarnation,
            places,
            motion,
            bytes: vec![None; len],
            unlanded: len,
            has_ended: false,
        });

        let (mut delay, split) = (
            self.cut_for(owner, Node::Donor(engine)),
            self.rng.usize(..len),
        );
        for offsets in [0..split, split..len] {
            delay += match self.mishap(8) {
                false => self.latency(),
                true if self.rng.bool() => self.a_while(),
                true => self.stall(owner),
            };
            self.after(delay, Event::Land(Piece(id, offsets)));
        }
        let ended = (delay + self.latency()).min(TRANSFER_TIMEOUT);
        self.tell(owner, ended, Input::TransferEnded(id));
        id
    }

    pub(crate) fn land(&mut self, Piece(id, offsets): Piece) -> Checked {
        self.trace(format_args!("bytes {offsets:?} of transfer {id} arrive"));
        let Engines { engines, transfers } = &mut self.engines;
        let transfer = &mut transfers[id];
        let target = &engines[transfer.engine];
        let is_lent = |&place: &usize| place < target.memory.len();
        if target.incarnation != transfer.incarnation || !transfer.places.iter().all(is_lent) {
            return Ok(());
        }
        match transfer.motion {
            Motion::Write { token, .. }
                if token < target.floor || target.fenced.contains(&token) =>
            {
                self.tally.count(Seen::WriteFenced);
                return Ok(());
            }
            // Only a fence stops a write, however its sender has ended.
            Motion::Write { .. } => {}
            _ if transfer.has_ended => return Ok(()),
            _ => {}
        }
        transfer.unlanded -= offsets.len();
        for offset in offsets {
            let (target, place) = (&mut engines[transfer.engine], transfer.places[offset]);
            let byte = target.memory[place];
            match &transfer.motion {
                Motion::Read => transfer.bytes[offset] = byte,
                Motion::Write { write, .. } => target.store(place, Some((*write, offset)))?,
                Motion::Fetch { engine, into } => engines[*engine].store(into[offset], byte)?,
            }
        }
        Ok(())
    }
}

impl ops::Index<usize> for Engines {
    type Output = Engine;

    fn index(&self, at: usize) -> &Engine {
        &self.engines[at]
    }
}

impl ops::IndexMut<usize> for Engines {
    fn index_mut(&mut self, at: usize) -> &mut Engine {
        &mut self.engines[at]
    }
}
