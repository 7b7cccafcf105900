//! A real redis-server.

use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;

use crate::{Authority, Port, Process, TIMEOUT, eventually};

/// A redis-server on loopback that keeps nothing on disk unless it is told to.
#[derive(Debug)]
pub struct Redis {
    process: Process,
    port: Port,
    /// If there is one, the plain port is only for [`cli`](Self::cli).
    tls_port: Option<Port>,
    login: Option<Login>,
    args: Vec<String>,
    folder: TempDir,
}

impl Redis {
    /// Starts a server that anyone may use.
    pub fn start() -> Self {
        Self::with_args(&[])
    }

    /// Starts a server with further settings, such as `["--appendonly", "yes"]`.
    pub fn with_args(args: &[&str]) -> Self {
        Self::start_for(None, args)
    }

    /// Starts a server that admits only this user. The user `default` gives a password-only login.
    pub fn with_login(user: &str, password: &str) -> Self {
        let login = Login {
            user: user.to_owned(),
            password: password.to_owned(),
        };
        Self::start_for(Some(login), &[])
    }

    /// Starts a server that speaks TLS, to its primary too, and asks for a client certificate.
    pub fn with_tls(authority: &Authority) -> Self {
        let port = Port::reserve();
        let [ca, cert, key] = ["ca.pem", "server.pem", "server.key"].map(|it| authority.path(it));
        let flags = [
            ["--tls-port", &port.number().to_string()],
            ["--tls-ca-cert-file", &ca],
            ["--tls-cert-file", &cert],
            ["--tls-key-file", &key],
            ["--tls-replication", "yes"],
        ];
        Self {
            tls_port: Some(port),
            ..Self::with_args(flags.as_flattened())
        }
    }

    fn start_for(login: Option<Login>, args: &[&str]) -> Self {
        let (port, folder) = (Port::reserve(), TempDir::new().expect("a folder for redis"));
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        Self {
            process: launch(&port, login.as_ref(), &args, &folder),
            port,
            tls_port: None,
            login,
            args,
            folder,
        }
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.tls_port.as_ref().unwrap_or(&self.port).address()
    }

    /// `redis://127.0.0.1:PORT` or `rediss://…`, without the login and the certificates.
    pub fn url(&self) -> String {
        let scheme = self.tls_port.as_ref().map_or("redis", |_| "rediss");
        format!("{scheme}://{}", self.address())
    }

    /// Runs redis-cli, logged in, and returns the reply: `cli(&["-n", "2", "GET", "key"])`.
    pub fn cli(&self, args: &[&str]) -> String {
        let mut command = Command::new("redis-cli");
        command.args([
            "-e",
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.number().to_string(),
        ]);
        if let Some(Login { user, password }) = &self.login {
            command
                .args(["--user", user])
                .env("REDISCLI_AUTH", password);
        }
        command.args(args);
        Process::output_of(command, "redis-tools")
    }

    /// Removes every key of every database.
    pub fn flush(&self) {
        assert_eq!(self.cli(&["FLUSHALL"]), "OK");
    }

    /// Makes it a replica, and returns once it has all that `primary` has.
    pub fn follow(&self, primary: SocketAddr) {
        let (host, port) = (primary.ip().to_string(), primary.port().to_string());
        assert_eq!(self.cli(&["REPLICAOF", &host, &port]), "OK");
        eventually(TIMEOUT, || {
            (self.cli(&["INFO", "replication"])).contains("master_link_status:up")
        });
    }

    /// Makes a replica a primary.
    pub fn promote(&self) {
        assert_eq!(self.cli(&["REPLICAOF", "NO", "ONE"]), "OK");
    }

    /// Kills the server. Its port stays reserved for [`restart`](Self::restart).
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the server if it runs, and starts one on the same port that has only what was on disk.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(&self.port, self.login.as_ref(), &self.args, &self.folder);
    }

    /// The server's process, to freeze and thaw.
    pub fn process(&self) -> &Process {
        &self.process
    }
}

struct Login {
    user: String,
    password: String,
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Login")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

fn launch(port: &Port, login: Option<&Login>, args: &[String], folder: &TempDir) -> Process {
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.number().to_string()]);
    command.args(["--save", "", "--repl-diskless-sync-delay", "0"]);
    command.arg("--dir").arg(folder.path()).args(args);
    if let Some(Login { user, password }) = login {
        if user != "default" {
            command.args(["--user", "default", "off"]);
        }
        command.args([
            "--user",
            user,
            "on",
            &format!(">{password}"),
            "~*",
            "&*",
            "+@all",
        ]);
    }
    let mut process = Process::spawn_packaged(command, "redis-server");
    process.wait_for_line("Ready to accept connections");
    process
}
