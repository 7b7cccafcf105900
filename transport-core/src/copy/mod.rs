//! The one way that this process copies between memories: host, shared or on a device.
//!
//! A [`CopyList`] goes into a [`CopyQueue`], and one completion comes out. The queue's own threads
//! copy within the host. What touches a device goes on to that device's [`DeviceQueue`], so a
//! device that is slow or stuck holds up no runtime and no other device.
//!
//! A queue does not wait for the application's kernels. Whoever lists a device's memory first waits
//! for its [default stream](after_default_streams), once for as many lists as it likes.

#[allow(unsafe_code)]
mod bounce;
mod default_stream;
#[allow(unsafe_code)]
mod device_queue;
#[allow(unsafe_code)]
mod list;
#[allow(unsafe_code)]
mod pinning;
mod queue;
#[allow(unsafe_code)]
mod stage;
#[allow(unsafe_code)]
mod streaming;
mod workers;

pub use default_stream::after_default_streams;
pub use device_queue::DeviceQueue;
pub use list::{CopyList, Piece, Place};
pub(crate) use pinning::PinnedPages;
pub use queue::CopyQueue;
pub use stage::Stage;
