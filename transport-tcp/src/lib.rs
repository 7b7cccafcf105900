//! Pipelined, striped one-sided reads and writes over TCP.
