//! Parts for writing a [`Transport`](crate::Transport), or a layer over several.
//!
//! A link is handed a [`Batch`] and starts it, which gives an [`InFlight`] handle. It cuts the work
//! up with a [`Slicer`], keeps a clone of the handle wherever the memory is in use, and reports
//! what landed and what failed. When the last clone is dropped, the caller gets the buffers back.

mod batch;
mod fenced;
mod in_flight;
mod region_table;
mod slicer;

pub use batch::Batch;
pub use fenced::FencedTokens;
pub use in_flight::{InFlight, Observer};
pub use region_table::RegionTable;
pub use slicer::{Slice, Slicer};

pub use crate::shared::SharedView;
