//! The names by which users mean a segment.

use transfer_engine::{Engine, PeerAddress};

/// The frameworks' default for `local_hostname`, which every host of a cluster would answer to.
const LOCALHOST: &str = "localhost";

/// The segment of a store that started `engine` as `local_hostname`. The engine may go by its
/// address instead, which has another port or even another host than its user knows of.
pub(super) fn choose(local_hostname: &str, engine: &Engine) -> String {
    if ["", LOCALHOST].contains(&local_hostname) {
        return engine.name().to_owned();
    }
    match PeerAddress::with_default_port(local_hostname, 0) {
        // The port tells the ranks of a host apart, and the master knows the name without it too.
        Ok(bare) if bare.port() == 0 => {
            PeerAddress::new(bare.host(), engine.address().port()).to_string()
        }
        _ => local_hostname.to_owned(),
    }
}

/// The preferred segments `names`, in which `localhost` first means the host of `engine`.
pub(super) fn resolve<'a>(
    names: &'a [String],
    engine: &'a Engine,
) -> impl Iterator<Item = &'a str> {
    names.iter().flat_map(|name| {
        let own_host = (name == LOCALHOST).then(|| engine.address().host());
        own_host.into_iter().chain([name.as_str()])
    })
}
