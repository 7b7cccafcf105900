//! What the HTTP ports have in common: their limits, and who is let in.

pub(crate) mod gate;
pub(crate) mod relay;
