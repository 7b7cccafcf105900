//! The kvferry command.
