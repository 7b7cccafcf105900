//! Counts of what a run exercised, without which passing would say little.

use std::{fmt, ops};

macro_rules! seen {
    ($($name:ident)*) => {
        /// Something that a run may exercise.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "a variant's name describes it")]
        pub enum Seen { $($name),* }

        impl Seen {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

seen! {
    Step
    HotCacheHit CallFailedAtOnce ConnectionReplaced
    Hit HitFromEarlierMaster LateReadConfirmed LateReadDiscarded ReadFailed
    Put Upsert Remove Sweep Eviction CallRepeated CallTimedOut PutRevoked WriteFenced
    PutSealed SealLost SealTaken PreparedPutDropped
    Pull PullInPartition PullAfterAbandon PullAfterWriterDied PullFenced FenceAwaitedPull
    WriterFrozenBetweenTurns WriterKilledBetweenTurns
    DonorFrozenBetweenTurns DonorKilledBetweenTurns DonorFrozenMidTurn DonorKilledMidTurn
    MappedRead MappedReadOfFrozenDonor DonorKilledMidMappedRead
    PowerCut StateLost Unconfirmed DeathProbed
    MasterCrash Takeover Deposed StallBeforeSending RosterSaved SaveFenced
    DonorCrash DonorRejoined DonorWiped DonorLeft CopyReported ManifestContinued
    ManifestCutShort CopyFetched FetchFailed
    Spill SpillFailed DiskFilled BufferedSpillLost ForgetUndone DiskSynced
    LookupAwaited Load LoadFromBuffer LoadAfterCrash LoadAfterClose LoadFailed ChecksumFailed
    ClientCrash Stall Partition ConnectionBroken FrameLost FrameRepeated OrdersRefused
}

/// How often each thing was [`Seen`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coverage([u64; Seen::ALL.len()]);

impl Coverage {
    pub(crate) fn count(&mut self, seen: Seen) {
        self[seen] += 1;
    }
}

impl Default for Coverage {
    fn default() -> Self {
        Self([0; _])
    }
}

impl ops::Index<Seen> for Coverage {
    type Output = u64;

    fn index(&self, seen: Seen) -> &u64 {
        &self.0[seen as usize]
    }
}

impl ops::IndexMut<Seen> for Coverage {
    fn index_mut(&mut self, seen: Seen) -> &mut u64 {
        &mut self.0[seen as usize]
    }
}

impl ops::AddAssign<&Self> for Coverage {
    fn add_assign(&mut self, other: &Self) {
        Seen::ALL.iter().for_each(|&it| self[it] += other[it]);
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |&seen: &Seen| writeln!(f, "{:>12} {seen:?}", self[seen]);
        Seen::ALL.iter().try_for_each(line)
    }
}
