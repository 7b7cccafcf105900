//! A real redis-server.

use std::net::SocketAddr;
use std::process::Command;

use crate::{Port, Process};

/// A redis-server on loopback that keeps nothing on disk.
#[derive(Debug)]
pub struct Redis {
    process: Process,
    port: Port,
    login: Option<Login>,
}

impl Redis {
    /// Starts a server that anyone may use.
    pub fn start() -> Self {
        Self::start_for(None)
    }

    /// Starts a server that admits only this user. The user `default` gives a password-only login.
    pub fn with_login(user: &str, password: &str) -> Self {
        Self::start_for(Some(Login {
            user: user.to_owned(),
            password: password.to_owned(),
        }))
    }

    fn start_for(login: Option<Login>) -> Self {
        let port = Port::reserve();
        let process = launch(&port, login.as_ref());
        Self {
            process,
            port,
            login,
        }
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// `redis://127.0.0.1:PORT`, without the login.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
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

    /// Kills the server. Its port stays reserved for [`restart`](Self::restart).
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the server if it runs, and starts an empty one on the same port.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(&self.port, self.login.as_ref());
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

fn launch(port: &Port, login: Option<&Login>) -> Process {
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.number().to_string()]);
    command.args(["--save", "", "--dbfilename", "te-testkit-never-written.rdb"]);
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
