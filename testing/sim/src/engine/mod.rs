//! Donors' memory, and the one-sided transfers that reach it piece by piece.

mod mapping;
mod pull;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{self, Range};
use std::time::Duration;

use store_client::transfer_engine::{Protocol, TransferError};
use store_protocol::{Extent, Id, SEAL, Site};

pub(crate) use self::pull::SubBatch;
use crate::oracle::WriteId;
use crate::scenario::pick;
use crate::world::{Event, Input, Node, World, ms};
use crate::{Checked, Seen, Violation};

/// Where every donor's memory starts, so that an address for one incarnation fits the next.
pub(crate) const BASE: u64 = 0x1000;

/// Where its seals start.
pub(crate) const SEALS_BASE: u64 = 0x100;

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
    pub(crate) seals: Vec<u8>,
    pub(crate) floor: Id,
    pub(crate) fenced: BTreeSet<Id>,
    /// The places of the bytes of each copy in the donor's manifest.
    pub(crate) listed: BTreeMap<Id, Vec<usize>>,
    /// What is left of the pulls that it has begun to copy.
    pulling: Vec<Piece>,
}

pub(crate) struct Transfer {
    pub(crate) placement: Id,
    pub(crate) engine: usize,
    incarnation: u64,
    places: Vec<usize>,
    motion: Motion,
    pub(crate) bytes: Vec<Byte>,
    /// How many bytes have yet to land or, in a pull, to be answered for.
    outstanding: usize,
    /// Stops what lands in its owner's memory. Nothing recalls a write.
    pub(crate) has_ended: bool,
}

pub(crate) enum Motion {
    Read,
    Write { write: WriteId, token: Id },
    Seal { token: Id },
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

    /// What the engine tells the owner of a transfer that has ended.
    pub(crate) fn result_of(&self, id: TransferId) -> Result<Protocol, TransferError> {
        let peer = self.transfers[id].engine.to_string();
        if self.transfers[id].has_landed() {
            Ok(Protocol::Tcp)
        } else if self.has_lost_target(id) || !self.is_lent(id) {
            Err(TransferError::Stale { peer })
        } else if self.is_fenced(id) {
            Err(TransferError::Fenced { peer })
        } else {
            let after = TRANSFER_TIMEOUT;
            Err(TransferError::TimedOut { peer, after })
        }
    }

    fn target_of(&self, id: TransferId) -> &Engine {
        &self.engines[self.transfers[id].engine]
    }

    fn has_lost_target(&self, id: TransferId) -> bool {
        self.target_of(id).incarnation != self.transfers[id].incarnation
    }

    fn is_lent(&self, id: TransferId) -> bool {
        let lent = match self.transfers[id].motion {
            Motion::Seal { .. } => self.target_of(id).seals.len(),
            _ => self.target_of(id).memory.len(),
        };
        self.transfers[id].places.iter().all(|&place| place < lent)
    }

    fn is_fenced(&self, id: TransferId) -> bool {
        let target = self.target_of(id);
        matches!(self.transfers[id].motion, Motion::Write { token, .. } | Motion::Seal { token }
            if token < target.floor || target.fenced.contains(&token))
    }

    fn copy(&mut self, Piece(id, offsets): Piece) -> Checked {
        let Self { engines, transfers } = self;
        let transfer = &mut transfers[id];
        for offset in offsets {
            let (target, place) = (&mut engines[transfer.engine], transfer.places[offset]);
            match &transfer.motion {
                Motion::Read => transfer.bytes[offset] = target.memory[place],
                Motion::Write { write, .. } => target.store(place, Some((*write, offset)))?,
                Motion::Seal { .. } => target.seals[place] = SEAL,
                Motion::Fetch { engine, into } => {
                    let byte = target.memory[place];
                    engines[*engine].store(into[offset], byte)?;
                }
            }
        }
        Ok(())
    }
}

impl Engine {
    pub(crate) fn crash(&mut self) {
        *self = Self::default();
    }

    /// Stops lending. A copy that has begun ends in the memory that is taken back.
    pub(crate) fn take_memory_back(&mut self) {
        self.memory.clear();
        self.seals.clear();
        self.listed.clear();
        self.pulling.clear();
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
        self.outstanding == 0
    }

    fn is_write(&self) -> bool {
        matches!(self.motion, Motion::Write { .. } | Motion::Seal { .. })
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
            engine,
            incarnation: site.incarnation,
            places,
            motion,
            bytes: vec![None; len],
            outstanding: len,
            has_ended: false,
        });

        let all = Piece(id, 0..len);
        if !self.scenario.shares_host(owner, engine) {
            self.send_over_network(owner, all);
        } else if self.engines.transfers[id].is_write() {
            self.start_pull(owner, all);
        } else {
            self.continue_mapped_read(owner, all);
        }
        id
    }

    fn send_over_network(&mut self, owner: Node, Piece(id, all): Piece) {
        let donor = Node::Donor(self.engines.transfers[id].engine);
        let (mut delay, split) = (self.cut_for(owner, donor), self.rng.usize(all.clone()));
        for offsets in [all.start..split, split..all.end] {
            delay += match self.mishap(8) {
                false => self.latency(),
                true if self.rng.bool() => self.a_while(),
                true => self.stall(owner),
            };
            self.after(delay, Event::Land(Piece(id, offsets)));
        }
        let ended = (delay + self.latency()).min(TRANSFER_TIMEOUT);
        self.tell(owner, ended, Input::TransferEnded(id));
    }

    pub(crate) fn land(&mut self, Piece(id, offsets): Piece) -> Checked {
        self.trace(format_args!("bytes {offsets:?} of transfer {id} arrive"));
        if self.engines.has_lost_target(id) || !self.engines.is_lent(id) {
            return Ok(());
        } else if self.engines.is_fenced(id) {
            self.coverage.count(Seen::WriteFenced);
            return Ok(());
        }
        let transfer = &mut self.engines.transfers[id];
        // Only a fence stops a write, however its sender has ended.
        if transfer.has_ended && !transfer.is_write() {
            return Ok(());
        }
        transfer.outstanding -= offsets.len();
        self.engines.copy(Piece(id, offsets))
    }

    /// As many of `offsets` as are copied in one go on one host: at least one.
    fn front_of(&mut self, offsets: Range<usize>) -> Range<usize> {
        offsets.start..self.rng.usize(offsets) + 1
    }

    /// A copy on one host is so short that faults at random times would seldom meet one.
    fn inject_fault_mid_copy(&mut self, owner: Node, id: TransferId) {
        // A read has far fewer steps at which to fail.
        let is_write = self.engines.transfers[id].is_write();
        if self.mishap(if is_write { 2 } else { 12 }) {
            let donor = Node::Donor(self.engines.transfers[id].engine);
            let victim = pick(&mut self.rng, [owner, donor]);
            self.freeze_or_kill(victim);
        }
    }

    fn report_end(&mut self, owner: Node, id: TransferId) {
        self.tell(owner, Duration::ZERO, Input::TransferEnded(id));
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
