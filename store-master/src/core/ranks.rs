//! Telling the ranks of one server by their calls: they make the same ones, at the same time.

use std::collections::VecDeque;
use std::time::Duration;

use super::SessionId;
use super::donors::DonorId;

/// How far one rank may lag behind another.
const MAX_LAG: Duration = Duration::from_secs(2);

/// The puts and the gets of one host that further ranks may yet repeat.
const MAX_PRECEDENTS: usize = 64;
const MAX_ECHOES: usize = 256;

/// Where the latest puts of one host went, so that the same put of each further rank goes there too.
/// A prompt needs the keys of all its ranks, so it would be lost with any of their donors.
#[derive(Default)]
pub(super) struct Precedents(VecDeque<Precedent>);

struct Precedent {
    shape: Shape,
    choice: Choice,
    at: Duration,
    /// A bit for each session that has made this put. Two that share a bit only fail to follow.
    ranks: u64,
}

/// What the ranks' puts of one prompt have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) keys: usize,
    pub(super) bytes: u64,
}

/// The donor that a put was drawn to, if any, and the one that it got.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) from: Option<DonorId>,
    pub(super) to: DonorId,
}

impl Precedents {
    /// The oldest choice that `applies` among those for puts of this shape by other sessions.
    pub(super) fn follow(
        &mut self,
        shape: Shape,
        session: SessionId,
        now: Duration,
        applies: impl Fn(Choice) -> bool,
    ) -> Option<DonorId> {
        while self.0.pop_front_if(|it| it.at + MAX_LAG < now).is_some() {}
        let is_open = |it: &&mut Precedent| {
            it.ranks & bit_of(session) == 0 && it.shape == shape && applies(it.choice)
        };
        let precedent = self.0.iter_mut().find(is_open)?;
        precedent.ranks |= bit_of(session);
        Some(precedent.choice.to)
    }

    pub(super) fn set(&mut self, shape: Shape, session: SessionId, now: Duration, choice: Choice) {
        if self.0.len() == MAX_PRECEDENTS {
            self.0.pop_front();
        }
        self.0.push_back(Precedent {
            shape,
            choice,
            at: now,
            ranks: bit_of(session),
        });
    }
}

/// The lookup that opened the latest request on one host.
#[derive(Default)]
pub(super) struct Opening {
    keys: usize,
    at: Duration,
    ranks: u64,
}

impl Opening {
    /// Whether a lookup of so many keys is the same one by a further rank. If not, it is the latest.
    pub(super) fn repeats(&mut self, keys: usize, session: SessionId, now: Duration) -> bool {
        let is_same =
            self.keys == keys && self.ranks & bit_of(session) == 0 && now <= self.at + MAX_LAG;
        if !is_same {
            *self = Self {
                keys,
                at: now,
                ranks: 0,
            };
        }
        self.ranks |= bit_of(session);
        is_same
    }
}

fn bit_of(session: SessionId) -> u64 {
    1 << (session.0 % u64::from(u64::BITS))
}

/// The latest gets of one host that followed a lookup. The ranks of a model with one cache for all
/// its heads each get the same keys, which serves those once.
#[derive(Default)]
pub(super) struct Echoes(VecDeque<(u64, SessionId, Duration)>);

impl Echoes {
    /// Whether another session has just got the keys with these hashes, for the same lookup.
    pub(super) fn is_echo(
        &mut self,
        hashes: &[u64],
        session: SessionId,
        follows_lookup: bool,
        now: Duration,
    ) -> bool {
        // Ranks may list them in any order.
        let batch = hashes.iter().fold(0, |sum: u64, &it| sum.wrapping_add(it));
        if follows_lookup {
            self.0.truncate(MAX_ECHOES - 1);
            self.0.push_front((batch, session, now));
            return false;
        }
        let mut lately = self.0.iter().take_while(|&&(_, _, at)| now <= at + MAX_LAG);
        lately
            .find(|it| it.0 == batch)
            .is_some_and(|&(_, first, _)| first != session)
    }
}
