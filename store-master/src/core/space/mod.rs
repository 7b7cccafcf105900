//! What is free in one donor's memory and on its disk.

mod allocator;
mod claims;
mod disk;

pub(crate) use self::allocator::{Allocator, Extents, footprint};
pub(crate) use self::claims::Claims;
pub(crate) use self::disk::{Disk, DiskSeq, disk_footprint};
