//! GPU memory for kvferry. The CUDA driver is loaded at run time, so building needs no toolkit.
//!
//! [`Cuda`] allocates [`Memory`](transport_core::Memory) on a GPU, or wraps a tensor's. Transports
//! and the store take it like any other. [`gpu_of`] tells a device pointer from a host pointer.
//!
//! Calls use each GPU's primary context, leave the thread's current context as it was, and copy on
//! streams of their own. Transfers wait for the default stream, and for no other.

#[allow(unsafe_code)]
mod capabilities;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod driver;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
mod kernel;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod stream;

pub use capabilities::Capabilities;
pub use cuda::{Cuda, gpu_of};
pub use transport_core;
