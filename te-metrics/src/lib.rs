//! The metrics of kvferry and their Prometheus exporter.
