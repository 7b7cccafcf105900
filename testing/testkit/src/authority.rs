//! Certificates, made with the openssl command.

use std::process::Command;

use tempfile::TempDir;

use crate::Process;

/// A private certificate authority. It has signed `server.pem`, for 127.0.0.1 alone, and
/// `client.pem`. Its own certificate is `ca.pem`, and each has its `.key`.
#[derive(Debug)]
pub struct Authority(TempDir);

impl Authority {
    /// Makes all three pairs.
    pub fn create() -> Self {
        let authority = Self(TempDir::new().expect("a folder for certificates"));
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
        authority.issue("ca", "-addext basicConstraints=critical,CA:TRUE");
        authority.issue("client", signed);
        authority.issue(
            "server",
            &format!("{signed} -addext subjectAltName=IP:127.0.0.1"),
        );
        authority
    }

    /// The absolute path of one of its files.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// `cacert=…&cert=…&key=…`, for a client that trusts it and shows `client.pem`.
    pub fn query(&self) -> String {
        let [cacert, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|it| self.path(it));
        format!("cacert={cacert}&cert={cert}&key={key}")
    }

    fn issue(&self, name: &str, flags: &str) {
        let line = format!(
            "req -config /dev/null -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
             -noenc -subj /CN={name} -keyout {name}.key -out {name}.pem {flags}"
        );
        let mut command = Command::new("openssl");
        command.current_dir(&self.0).args(line.split(' '));
        Process::output_of(command, "openssl");
    }
}
