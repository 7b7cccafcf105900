//! Connections to redis over TLS.

use ::redis::{
    Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult,
    TlsCertificates,
};
use rustls::crypto::CryptoProvider;

use crate::store::tls::TlsFiles;

pub(super) async fn client(
    info: ConnectionInfo,
    host: &str,
    port: u16,
    files: &TlsFiles,
) -> RedisResult<Client> {
    let unusable = |reason: String| (ErrorKind::InvalidClientConfig, "certificates", reason);
    let pems = files.read().await.map_err(|it| unusable(it.to_string()))?;
    let certificates = TlsCertificates {
        root_cert: pems.cacert.map(Into::into),
        client_tls: pems.identity.map(|(cert, key)| ClientTlsConfig {
            client_cert: cert.into(),
            client_key: key.into(),
        }),
    };
    // The redis crate takes only the process's provider. With none installed it installs one too,
    // but panics if the program is built with two.
    if CryptoProvider::get_default().is_none() {
        #[allow(deprecated, reason = "the other provider is a far larger C build")]
        let _lost_race = rustls::crypto::ring::default_provider().install_default();
    }
    let info = info.set_addr(ConnectionAddr::TcpTls {
        host: host.to_owned(),
        port,
        insecure: false,
        tls_params: None,
    });
    Ok(Client::build_with_tls(info, certificates).map_err(|it| unusable(it.to_string()))?)
}
