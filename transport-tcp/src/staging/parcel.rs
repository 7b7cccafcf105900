use std::task::{Context, Poll, ready};

use transport_core::{MemoryLocation, Result, Stage};

use super::DeviceRange;

/// Short, because the thread waits for these copies.
const UNPINNED_LEN: usize = 128 << 10;

/// A stretch of the stream in host memory, on its way to or from one device.
#[derive(Debug)]
pub(super) struct Parcel {
    room: Room,
    direction: Direction,
    location: MemoryLocation,
    capacity: usize,
    len: usize,
    /// Each with its offset in the room.
    ranges: Vec<(usize, DeviceRange)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
}

#[derive(Debug)]
enum Room {
    Pinned(Box<dyn Stage>),
    /// The device had no stage free. Waiting for one would let stalled peers hold up the others.
    Unpinned(Vec<u8>, Result<()>),
}

impl Parcel {
    /// An empty parcel for the device of `range`.
    pub(super) fn new(direction: Direction, range: &DeviceRange) -> Self {
        let mut room = match range.device().stage() {
            Some(stage) => Room::Pinned(stage),
            None => Room::Unpinned(vec![0; UNPINNED_LEN], Ok(())),
        };
        Self {
            capacity: room.bytes().len(),
            room,
            direction,
            location: range.region.location(),
            len: 0,
            ranges: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn location(&self) -> MemoryLocation {
        self.location
    }

    /// How many bytes of `range` can be added.
    pub(super) fn room_for(&self, range: &DeviceRange) -> usize {
        match range.region.location() == self.location {
            true => range.len.min(self.capacity - self.len),
            false => 0,
        }
    }

    pub(super) fn contents(&mut self) -> &[u8] {
        &self.room.bytes()[..self.len]
    }

    /// The room behind the contents.
    pub(super) fn spare(&mut self) -> &mut [u8] {
        &mut self.room.bytes()[self.len..]
    }

    /// Adds `len` spare bytes to the contents, which no device has a part in.
    pub(super) fn add_host(&mut self, len: usize) {
        assert!(len <= self.capacity - self.len);
        self.len += len;
    }

    /// Adds `len` spare bytes to the contents, which stand for the start of `range`.
    pub(super) fn add_device(&mut self, mut range: DeviceRange, len: usize) {
        assert!(len > 0 && len <= self.room_for(&range));
        range.len = len;
        self.ranges.push((self.len, range));
        self.len += len;
    }

    /// Starts the copies. Ranges that follow each other on both sides go as one.
    pub(super) fn start(&mut self) {
        let runs = self
            .ranges
            .chunk_by(|(offset, range), (next_offset, next)| {
                offset + range.len == *next_offset
                    && range.addr + range.len as u64 == next.addr
                    && range.region.id() == next.region.id()
            });
        for run in runs {
            let (offset, first) = (run[0].0, &run[0].1);
            let len = run.iter().map(|(_, range)| range.len).sum();
            match (&mut self.room, self.direction) {
                // SAFETY: the run lies in a region at the stage's location. `ranges` keeps that
                // alive until the copy has ended, and dropping the parcel waits for that.
                (Room::Pinned(stage), Direction::ToDevice) => unsafe {
                    stage.start_copy_in(first.addr, offset, len);
                },
                // SAFETY: as above.
                (Room::Pinned(stage), Direction::FromDevice) => unsafe {
                    stage.start_copy_out(first.addr, offset, len);
                },
                (Room::Unpinned(_, Err(_)), _) => {}
                (Room::Unpinned(bytes, result), Direction::ToDevice) => {
                    *result = first.device().copy_in(first.addr, &bytes[offset..][..len]);
                }
                (Room::Unpinned(bytes, result), Direction::FromDevice) => {
                    let target = &mut bytes[offset..][..len];
                    *result = first.device().copy_out(first.addr, target);
                }
            }
        }
    }

    /// Gives up the claims on success, since the parcel may yet wait long for the socket.
    pub(super) fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &mut self.room {
            Room::Pinned(stage) => ready!(stage.poll_done(cx))?,
            Room::Unpinned(_, result) => result.clone()?,
        }
        self.ranges.clear();
        Poll::Ready(Ok(()))
    }

    /// Asks to hear of the end before the parcel's turn comes. A device takes a while to answer
    /// even about copies that have ended, and parcels should not wait for that one after another.
    pub(super) fn watch(&mut self, cx: &mut Context<'_>) {
        // The result keeps, for when its turn comes.
        let _ = self.poll_done(cx);
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        let result = match &mut self.room {
            Room::Pinned(stage) => stage.wait(),
            Room::Unpinned(_, result) => result.clone(),
        };
        if let (Err(error), Direction::ToDevice) = (result, self.direction) {
            for (_, range) in &self.ranges {
                range.claim.copy_in_failed(&error);
            }
        }
    }
}

impl Room {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Pinned(stage) => stage.bytes(),
            Self::Unpinned(bytes, _) => bytes,
        }
    }
}
