//! The flags of the KV events.

use anyhow::{Context, Result, ensure};
use store_master::{Config, KvEvents};
use tracing::warn;

use crate::gflags::{self, given};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
pub(super) struct EventFlags {
    /// Tell routers which keys the store holds; needs the next two
    #[arg(long)]
    enable_kv_events: bool,
    /// Where ZeroMQ subscribers connect, such as tcp://0.0.0.0:5557
    #[arg(long, value_name = "ENDPOINT")]
    kv_events_bind_endpoint: Option<String>,
    /// The name of this store in every event
    #[arg(long, value_name = "NAME")]
    kv_events_backend_id: Option<String>,
    /// Name the key in each event; if false, only keys that are numbers are told
    #[arg(long, default_value = "true")]
    kv_events_emit_object_key: bool,
    /// Add the fields of vLLM's and SGLang's events
    #[arg(long, default_value = "true")]
    kv_events_emit_legacy_compat: bool,
    /// The events by which a subscriber may lag before it starts over; 0 is all that fit in 256 MiB
    #[arg(long, value_name = "COUNT", default_value_t = 1 << 16)]
    kv_events_queue_capacity: usize,
    /// Publish despite a cluster secret, which routers cannot prove
    #[arg(long)]
    kv_events_public: bool,
    #[arg(long, hide = true)]
    kv_events_model_name: Option<String>,
    #[arg(long, hide = true)]
    kv_events_block_size: Option<u32>,
    #[arg(long, hide = true)]
    kv_events_additional_salt: Option<String>,
    #[arg(long, hide = true)]
    kv_events_lora_name: Option<String>,
    #[arg(long, hide = true)]
    kv_events_dp_rank: Option<u32>,
    #[arg(long, hide = true)]
    kv_events_tenant_id: Option<String>,
}

impl EventFlags {
    /// `config` must have its secret already.
    pub(super) fn configure(&self, config: &mut Config) -> Result<()> {
        let endpoint = given(&self.kv_events_bind_endpoint);
        if !self.enable_kv_events {
            if endpoint.is_some() {
                warn!("no KV events are published without --enable_kv_events");
            }
            return Ok(());
        }
        let (endpoint, backend_id) = endpoint.zip(given(&self.kv_events_backend_id)).context(
            "--enable_kv_events needs --kv_events_bind_endpoint and --kv_events_backend_id",
        )?;
        ensure!(
            config.secret.is_none() || self.kv_events_public,
            "routers cannot prove the cluster secret, so KV events show every key to whoever can \
             reach {endpoint}; guard that port and give --kv_events_public"
        );
        ensure!(
            given(&self.kv_events_tenant_id).is_none_or(|it| it == "default"),
            "each event names the tenant of its own key; leave out --kv_events_tenant_id"
        );
        let address = address_of(endpoint).with_context(|| {
            format!("--kv_events_bind_endpoint must be tcp://HOST:PORT, not {endpoint:?}")
        })?;
        let mut events = KvEvents::new(address, backend_id);
        events.emit_object_key = self.kv_events_emit_object_key;
        events.emit_legacy_compat = self.kv_events_emit_legacy_compat;
        events.queue_capacity = match self.kv_events_queue_capacity {
            0 => usize::MAX,
            capacity => capacity,
        };
        events.is_public = self.kv_events_public;
        events.model_name = given(&self.kv_events_model_name).map(Into::into);
        events.block_size = self.kv_events_block_size.filter(|&it| it > 0);
        events.additional_salt = given(&self.kv_events_additional_salt).map(Into::into);
        events.lora_name = given(&self.kv_events_lora_name).map(Into::into);
        events.dp_rank = self.kv_events_dp_rank;
        config.kv_events = Some(events);
        Ok(())
    }
}

/// To ZeroMQ, `*` is every interface, or any port.
fn address_of(endpoint: &str) -> Option<String> {
    let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    let host = if host == "*" { "0.0.0.0" } else { host };
    let port: u16 = if port == "*" { 0 } else { port.parse().ok()? };
    Some(format!("{host}:{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_read_as_zeromq_reads_it() {
        for (endpoint, address) in [
            ("tcp://*:5557", Some("0.0.0.0:5557")),
            ("tcp://[::1]:*", Some("[::1]:0")),
            ("tcp://localhost:65536", None),
            ("localhost:5557", None),
        ] {
            assert_eq!(address_of(endpoint).as_deref(), address);
        }
    }
}
