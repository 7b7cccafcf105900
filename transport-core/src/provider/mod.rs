//! Parts for writing a [`Transport`](crate::Transport), or a layer over several.
//!
//! A link is handed a [`Batch`] and starts it, which gives an [`InFlight`] handle. It cuts the work
//! up with a [`Slicer`], keeps a clone of the handle wherever the memory is in use, and reports
//! what landed and what failed. When the last clone is dropped, the caller gets the buffers back.
//!
//! A link that copies takes the batch in [`SubBatches`]. One that moves only host bytes hands
//! batches with device memory to a [`Stager`].

mod batch;
mod fenced;
mod in_flight;
mod ordered;
mod region_table;
mod slicer;
mod stager;
#[allow(unsafe_code)]
mod sub_batch;
mod tasks;
mod window;

pub use batch::Batch;
pub use fenced::FencedTokens;
pub use in_flight::{InFlight, Observer};
pub use ordered::behind_default_streams;
pub use region_table::RegionTable;
pub use slicer::{Run, Slice, Slicer};
pub use stager::Stager;
pub use sub_batch::{BatchLimit, SubBatch, SubBatches};
pub use tasks::Tasks;
pub use window::Window;

pub use crate::shared::map_shared;
