//! Reading the master's replies, and checking that they fit their calls.

use store_protocol::{Located, Object, Placement, Reason, Reply, Status};

use crate::{Error, Result};

/// The reply unless it is a refusal, or `None` if the call has to go to another master.
pub fn accepted(reply: Option<Reply>) -> Result<Option<Reply>> {
    match reply.ok_or_else(Error::unexpected_reply)? {
        Reply::Refusal(refusal) if refusal.reason() == Reason::NotLeader => Ok(None),
        Reply::Refusal(refusal) => Err(Error::from_refusal(&refusal)),
        reply => Ok(Some(reply)),
    }
}

/// The result of a key whose call has nothing more to tell.
pub(crate) fn done(status: Status) -> Result<()> {
    match status {
        Status::Done => Ok(()),
        other => Err(Error::from_status(other)),
    }
}

pub(crate) fn statuses(reply: Reply, count: usize) -> Result<Vec<Status>> {
    match reply {
        Reply::Statuses(it) if it.statuses.len() == count => {
            Ok(it.statuses.into_iter().map(Status::from_wire).collect())
        }
        _ => Err(Error::unexpected_reply()),
    }
}

/// Checks what the rest of the client relies on: each placement has a site, and room for its object.
pub(crate) fn located(reply: Reply, count: usize) -> Result<Located> {
    checked(reply, count, |object, placement| {
        let room = placement.extents.iter().try_fold(0_u64, |room, extent| {
            extent.addr.checked_add(extent.len)?;
            room.checked_add(extent.len)
        });
        room >= Some(object.len)
    })
}

/// Like [`located`], for placements that are not to be read, and may be on disk.
pub(crate) fn described(reply: Reply, count: usize) -> Result<Located> {
    checked(reply, count, |_, _| true)
}

fn checked(
    reply: Reply,
    count: usize,
    test: impl Fn(&Object, &Placement) -> bool,
) -> Result<Located> {
    let Reply::Located(located) = reply else {
        return Err(Error::unexpected_reply());
    };
    let is_sound = |object: &Object, placement: &Placement| {
        (placement.site as usize) < located.sites.len() && test(object, placement)
    };
    let mut objects = located.objects.iter();
    let fits = objects.len() == count
        && objects.all(|object| object.placements.iter().all(|it| is_sound(object, it)));
    fits.then_some(located).ok_or_else(Error::unexpected_reply)
}
