//! The test kit against real processes and servers.

mod pattern;
mod process;
mod servers;
mod waiting;
