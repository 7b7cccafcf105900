//! Who may enter a port.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Once,
};

use crate::{
    Denial, TrustedNetworks,
    auth::Secret,
    user::{self, Uid},
};

/// Who may enter a port. With a secret, the secret decides. Without one, where the caller is does:
///
/// | The port listens | It serves |
/// |---|---|
/// | On loopback, or on a Unix socket | Its own user and root |
/// | Further | The trusted networks, and its own user and root over loopback |
#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// What every caller must prove that it has.
    pub secret: Option<Secret>,
    /// Whose hosts may call where there is no secret.
    pub trusted_networks: TrustedNetworks,
}

impl Admission {
    /// From the settings of a port, which keep the two apart.
    pub fn new(secret: &Option<Secret>, trusted_networks: &TrustedNetworks) -> Self {
        Self {
            secret: secret.clone(),
            trusted_networks: trusted_networks.clone(),
        }
    }

    /// `ends` are the caller's and ours.
    pub(crate) fn check_tcp(&self, bound: IpAddr, ends: [SocketAddr; 2]) -> Result<(), Denial> {
        let caller = ends[0].ip().to_canonical();
        let is_private = bound.to_canonical().is_loopback();
        if self.secret.is_some() || !is_private && self.trusted_networks.contains(caller) {
            Ok(())
        } else if is_private || caller.is_loopback() {
            self.check_user(user::of_tcp_socket(ends))
        } else {
            Err(Denial::Untrusted(caller))
        }
    }

    pub(crate) fn check_user(&self, caller: Option<Uid>) -> Result<(), Denial> {
        match caller {
            _ if self.secret.is_some() => Ok(()),
            Some(user) if user == user::ROOT || user::is_own(user) => Ok(()),
            Some(user) => Err(Denial::OtherUser(user)),
            None => Err(Denial::UnknownUser),
        }
    }

    /// Warns once in each process.
    pub(crate) fn warn_if_exposed(&self, listener: SocketAddr) {
        static WARNED: Once = Once::new();
        if self.secret.is_none() && !listener.ip().to_canonical().is_loopback() {
            WARNED.call_once(|| {
                tracing::warn!(
                    %listener,
                    "no cluster secret is set, so whoever is on a trusted network can read and \
                     overwrite the cache; set KVFERRY_SECRET_FILE"
                );
            });
        }
    }
}
