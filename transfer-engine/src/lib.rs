//! A node that moves registered memory over RDMA or TCP.
