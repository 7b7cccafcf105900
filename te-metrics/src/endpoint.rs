//! Where this process can be scraped, for those who tell Prometheus of it.

use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;

/// The addresses of the running exporters, oldest first.
pub(crate) static EXPORTERS: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// The `host:port` of this process's oldest running exporter, if it has one.
///
/// If that listens on every interface, the host is `own_host`.
pub fn scrape_address(own_host: &str) -> Option<String> {
    Some(reachable(*EXPORTERS.lock().first()?, own_host))
}

fn reachable(address: SocketAddr, own_host: &str) -> String {
    let port = address.port();
    match own_host.parse::<IpAddr>() {
        _ if !address.ip().is_unspecified() => address.to_string(),
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{own_host}:{port}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wildcard_gives_way_to_the_own_host() {
        for (bound, own_host, expected) in [
            ("127.0.0.2:9", "node-1", "127.0.0.2:9"),
            ("0.0.0.0:9", "node-1", "node-1:9"),
            ("[::]:9", "::1", "[::1]:9"),
        ] {
            assert_eq!(reachable(bound.parse().unwrap(), own_host), expected);
        }
    }
}
