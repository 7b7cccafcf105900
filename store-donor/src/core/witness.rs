//! What a donor can tell a new master of the roster, with no I/O and no clock.

use std::time::Duration;

use store_protocol::limits::TESTIMONY_LIFETIME;
use store_protocol::{Amendment, Id, Join, Roster};

#[derive(Debug, Default)]
pub(crate) struct Witness {
    /// The latest revision that it knows of.
    revision: Id,
    copy: Option<Roster>,
    /// A master that it has served was in touch with it no earlier than this.
    heard_at: Option<Duration>,
    /// When this connection's latest orders were sent, at the earliest, and by the master's clock.
    ordered_at: Duration,
    masters_clock: Option<Duration>,
    is_admitted: bool,
    has_resigned: bool,
}

impl Witness {
    /// One that knows of `revision` from a disk or from its predecessor, and has no copy.
    pub(crate) fn knowing(revision: Id) -> Self {
        Self {
            revision,
            ..Self::default()
        }
    }

    pub(crate) fn revision(&self) -> Id {
        self.revision
    }

    /// Starts a connection, and completes the join to send on it.
    pub(crate) fn testify(&mut self, now: Duration, join: Join) -> Join {
        (self.ordered_at, self.masters_clock, self.is_admitted) = (now, None, false);
        self.copy.take_if(|it| it.revision < self.revision);
        let heard_at = *self.heard_at.get_or_insert(now);
        Join {
            revision: self.revision,
            roster: self.copy.as_ref().map(|it| Box::new(it.whole())),
            may_testify: !self.has_resigned && now < heard_at + TESTIMONY_LIFETIME,
            ..join
        }
    }

    /// Goes by the master's clock, since orders may have lain in a buffer while this process was
    /// frozen. The sixteenth more keeps a slow master's clock from falling behind for good.
    pub(crate) fn note_orders(&mut self, now: Duration, sent_at: Duration) {
        let since_last =
            sent_at.saturating_sub(self.masters_clock.replace(sent_at).unwrap_or(sent_at));
        self.ordered_at = now.min(self.ordered_at + since_last + since_last / 16);
        if self.is_admitted {
            self.heard_at = Some(self.ordered_at);
        }
    }

    /// Takes a round of the roster, unless it does not follow the copy.
    pub(crate) fn keep(&mut self, amendment: Amendment) -> bool {
        let copy = self.copy.get_or_insert_default();
        let follows = copy.is_followed_by(&amendment);
        if follows {
            let revision = amendment.revision;
            copy.apply(amendment);
            self.admit(revision);
        }
        follows
    }

    /// Notes that the master of this connection has it on a `revision` of its roster.
    pub(crate) fn admit(&mut self, revision: Id) {
        self.revision = self.revision.max(revision);
        (self.heard_at, self.is_admitted) = (Some(self.ordered_at), true);
    }

    /// A master that has been told of its leaving counts on it to testify no more.
    pub(crate) fn resign(&mut self) {
        self.has_resigned = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn revision(serial: u64) -> Id {
        Id { epoch: 1, serial }
    }

    fn round(serial: u64, is_whole: bool) -> Amendment {
        Amendment {
            revision: revision(serial),
            is_whole,
            ..Amendment::default()
        }
    }

    fn keeping() -> Witness {
        let mut witness = Witness::default();
        witness.testify(Duration::ZERO, Join::default());
        witness.note_orders(Duration::ZERO, Duration::ZERO);
        assert!(witness.keep(round(5, true)));
        witness
    }

    #[test]
    fn a_copy_is_brought_along_only_while_it_is_the_latest_known() {
        let mut witness = keeping();
        assert!(!witness.keep(round(7, false)) && witness.keep(round(6, false)));
        let join = witness.testify(SECOND, Join::default());
        assert_eq!(join.roster.unwrap().revision, revision(6));

        witness.admit(revision(9));
        let join = witness.testify(SECOND, Join::default());
        assert_eq!((join.revision, join.roster), (revision(9), None));
    }

    #[test]
    fn orders_that_lay_in_a_buffer_do_not_renew_a_testimony() {
        let later = TESTIMONY_LIFETIME + 2 * SECOND;
        for (sent_at, may_testify) in [(SECOND, false), (later, true)] {
            let mut witness = keeping();
            witness.note_orders(later, sent_at);
            assert_eq!(
                witness.testify(later, Join::default()).may_testify,
                may_testify
            );
        }
    }
}
