//! The client against a real master, real donors and the engine's TCP transport.

mod calls;
mod cluster;
mod context;
mod disk;
#[cfg(feature = "embedded")]
mod embedded;
mod failures;
mod hot_cache;
mod long_batches;
mod metrics;
mod mooncake;
mod options;
mod outages;
mod pressure;
mod put_sessions;
mod queue_pairs;
mod ranges;
mod relay;
mod replicas;
mod restarts;
mod stalls;
mod sweeps;
mod tenants;
mod upserts;
mod writers;
