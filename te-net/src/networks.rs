use std::{env, fmt, net::IpAddr, str::FromStr, sync::Arc};

use if_addrs::IfAddr;
use ipnet::IpNet;

const VARIABLE: &str = "KVFERRY_TRUSTED_NETWORKS";
/// Stands in a list for what is trusted when there is none.
const DEFAULT: &str = "default";

/// The networks whose hosts may call a port that has no secret.
///
/// By default these are the private ranges and the host's own subnets. A list replaces them, unless
/// it has the word `default`.
///
/// ```
/// let networks: te_net::TrustedNetworks = "10.1.0.0/16, 2001:db8::7".parse()?;
/// assert!(networks.contains("10.1.2.3".parse()?) && !networks.contains("10.2.0.1".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrustedNetworks {
    listed: Arc<[IpNet]>,
    has_default: bool,
}

/// An item of a list of [`TrustedNetworks`] that names none.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} in {VARIABLE} is not a network such as 10.1.0.0/16, an address, or `{DEFAULT}`")]
pub struct InvalidNetwork(String);

impl TrustedNetworks {
    /// Those in `KVFERRY_TRUSTED_NETWORKS`.
    pub fn from_env() -> Result<Self, InvalidNetwork> {
        let list = env::var_os(VARIABLE).unwrap_or_default();
        match list.to_string_lossy().trim() {
            "" => Ok(Self::default()),
            list => list.parse(),
        }
    }

    /// Whether `ip` is on one of them.
    pub fn contains(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        self.listed.iter().any(|network| network.contains(&ip))
            || self.has_default && (is_private(ip) || is_on_own_subnet(ip))
    }
}

impl Default for TrustedNetworks {
    fn default() -> Self {
        Self {
            listed: Arc::default(),
            has_default: true,
        }
    }
}

/// Commas or white space part the items.
impl FromStr for TrustedNetworks {
    type Err = InvalidNetwork;

    fn from_str(list: &str) -> Result<Self, InvalidNetwork> {
        let items = list.split(',').flat_map(str::split_whitespace);
        let (defaults, others): (Vec<_>, Vec<_>) =
            items.partition(|item| item.eq_ignore_ascii_case(DEFAULT));
        if defaults.is_empty() && others.is_empty() {
            return Err(InvalidNetwork(list.into()));
        }
        let parse = |item: &str| {
            let network = item
                .parse()
                .or_else(|_| item.parse().map(|ip: IpAddr| ip.into()));
            network.map_err(|_| InvalidNetwork(item.into()))
        };
        Ok(Self {
            listed: others.into_iter().map(parse).collect::<Result<_, _>>()?,
            has_default: !defaults.is_empty(),
        })
    }
}

impl fmt::Display for TrustedNetworks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = self.listed.iter().map(IpNet::to_string);
        let items: Vec<_> = listed
            .chain(self.has_default.then(|| DEFAULT.into()))
            .collect();
        f.write_str(&items.join(","))
    }
}

/// Whether the internet does not route it. Pods often have addresses of 100.64.0.0/10.
fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => {
            let is_shared = matches!(ip.octets(), [100, 64..128, ..]);
            ip.is_private() || ip.is_loopback() || ip.is_link_local() || is_shared
        }
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local(),
    }
}

/// Asked each time, since interfaces come and go. Only callers with a public address cost that.
fn is_on_own_subnet(ip: IpAddr) -> bool {
    let mut interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    interfaces.any(|interface| {
        let prefix_len = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        prefix_len > 0 && IpNet::new(interface.ip(), prefix_len).is_ok_and(|it| it.contains(&ip))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trusts(list: &str, ip: &str) -> bool {
        let networks: TrustedNetworks = list.parse().unwrap();
        assert_eq!(networks.to_string().parse().ok().as_ref(), Some(&networks));
        networks.contains(ip.parse().unwrap())
    }

    #[test]
    fn the_default_ends_where_the_private_ranges_do() {
        for ip in [
            "10.9.8.7",
            "172.31.0.1",
            "100.127.0.1",
            "::ffff:192.168.0.1",
            "fd00::1",
        ] {
            assert!(trusts("default", ip), "{ip}");
        }
        for ip in ["172.32.0.1", "100.128.0.1", "::ffff:11.0.0.1", "3fff::1"] {
            assert!(!trusts("default", ip), "{ip}");
        }
    }

    #[test]
    fn a_list_replaces_the_default_unless_it_names_that() {
        assert!(trusts("11.0.0.9/24,3fff::1", "11.0.0.1") && !trusts("11.0.0.9", "11.0.0.1"));
        assert!(!trusts("11.0.0.0/24", "10.0.0.1"));
        assert!(trusts(" 11.0.0.0/24 ,\r\nDefault,", "10.0.0.1"));
    }

    #[test]
    fn what_names_no_network_is_refused() {
        for list in ["", ",", "10.0.0.0/33", "10.0.0", "10.0.0.0/8 lan"] {
            assert!(list.parse::<TrustedNetworks>().is_err(), "{list}");
        }
    }
}
