//! One-sided RDMA reads and writes on reliable connections.
