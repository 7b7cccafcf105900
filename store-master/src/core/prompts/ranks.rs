//! Telling the ranks of one server by their calls: they make the same ones, at the same time.

use std::collections::VecDeque;
use std::time::Duration;

use crate::core::ids::{DonorId, SessionId};

/// How far one rank may lag behind another.
const MAX_LAG: Duration = Duration::from_secs(2);

/// The puts and the gets of one host that further ranks may yet repeat.
const MAX_PUTS: usize = 64;
const MAX_GETS: usize = 256;

/// Where the latest puts of one host went, so that the same put of each further rank goes there too.
/// A prompt needs the keys of all its ranks, so it would be lost with any of their donors.
#[derive(Default)]
pub(crate) struct RankPuts(VecDeque<RankPut>);

struct RankPut {
    shape: Shape,
    choice: Choice,
    at: Duration,
    /// A bit for each session that has made this put. Two that share a bit only fail to follow.
    ranks: u64,
}

/// What the ranks' puts of one prompt have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) keys: usize,
    pub(crate) bytes: u64,
}

/// The donor that a put was drawn to, if any, and the one that it got.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub(crate) from: Option<DonorId>,
    pub(crate) to: DonorId,
}

impl RankPuts {
    /// The oldest choice that `applies` among those for puts of this shape by other sessions.
    pub(crate) fn follow(
        &mut self,
        shape: Shape,
        session: SessionId,
        now: Duration,
        applies: impl Fn(Choice) -> bool,
    ) -> Option<DonorId> {
        while self.0.pop_front_if(|it| it.at + MAX_LAG < now).is_some() {}
        let is_open = |it: &&mut RankPut| {
            it.ranks & bit_of(session) == 0 && it.shape == shape && applies(it.choice)
        };
        let put = self.0.iter_mut().find(is_open)?;
        put.ranks |= bit_of(session);
        Some(put.choice.to)
    }

    pub(crate) fn set(&mut self, shape: Shape, session: SessionId, now: Duration, choice: Choice) {
        if self.0.len() == MAX_PUTS {
            self.0.pop_front();
        }
        self.0.push_back(RankPut {
            shape,
            choice,
            at: now,
            ranks: bit_of(session),
        });
    }
}

/// The lookup that opened the latest request on one host.
#[derive(Default)]
pub(crate) struct RankLookup {
    keys: usize,
    at: Duration,
    ranks: u64,
}

impl RankLookup {
    /// Whether a lookup of so many keys is the same one by a further rank. If not, it is the latest.
    pub(crate) fn repeats(&mut self, keys: usize, session: SessionId, now: Duration) -> bool {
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
pub(crate) struct RankGets(VecDeque<(u64, SessionId, Duration)>);

impl RankGets {
    /// Whether another session has just got the keys with these hashes, for the same lookup.
    pub(crate) fn is_by_further_rank(
        &mut self,
        hashes: &[u64],
        session: SessionId,
        follows_lookup: bool,
        now: Duration,
    ) -> bool {
        // Ranks may list them in any order.
        let batch = hashes.iter().fold(0, |sum: u64, &it| sum.wrapping_add(it));
        if follows_lookup {
            self.0.truncate(MAX_GETS - 1);
            self.0.push_front((batch, session, now));
            return false;
        }
        let mut lately = self.0.iter().take_while(|&&(_, _, at)| now <= at + MAX_LAG);
        lately
            .find(|it| it.0 == batch)
            .is_some_and(|&(_, first, _)| first != session)
    }
}
