//! The test kit against real processes and servers.

mod gpu;
mod pattern;
mod process;
mod servers;
mod waiting;
