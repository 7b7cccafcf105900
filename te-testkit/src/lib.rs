//! Servers, child processes and byte patterns for the tests of kvferry.
