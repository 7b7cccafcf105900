//! The transport trait, registered memory and transfer futures of kvferry.
