//! Parts for writing a [`Transport`](crate::Transport), or a layer over several.
//!
//! A link is handed a [`Batch`] and starts it, which gives an [`InFlight`] handle. It cuts the work
//! up with a [`Slicer`], keeps a clone of the handle wherever the memory is in use, and reports
//! what landed and what failed. When the last clone is dropped, the caller gets the buffers back.
//!
//! A link that copies takes the batch in [`Turns`]. One that moves only host bytes hands batches
//! with device memory to a [`Relay`].

mod batch;
mod fenced;
mod in_flight;
mod ordered;
mod region_table;
mod relay;
mod slicer;
mod tasks;
#[allow(unsafe_code)]
mod turn;
mod window;

pub use batch::Batch;
pub use fenced::FencedTokens;
pub use in_flight::{InFlight, Observer};
pub use ordered::behind_default_streams;
pub use region_table::RegionTable;
pub use relay::Relay;
pub use slicer::{Run, Slice, Slicer};
pub use tasks::Tasks;
pub use turn::{Backlog, Turn, Turns};
pub use window::Window;

pub use crate::shared::SharedView;
