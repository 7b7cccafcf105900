//! The servers that a connection string names, and what each asks of its clients.

#![allow(
    dead_code,
    reason = "a build that lacks a back end still parses its strings"
)]

use te_net::auth::{Secret, Token};
use url::Url;

use super::tls::TlsFiles;

#[derive(Clone)]
pub(crate) struct RedisServer {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: u32,
    pub(crate) tls: Option<TlsFiles>,
}

#[derive(Clone)]
pub(crate) struct EtcdCluster {
    /// The `host:port` of each.
    pub(crate) members: Vec<String>,
    pub(crate) tls: Option<TlsFiles>,
}

#[derive(Clone)]
pub(crate) struct HttpEndpoint {
    pub(crate) url: Url,
    pub(crate) secret: Option<Secret>,
    pub(crate) token: Option<Token>,
}
