//! A real etcd cluster.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::{Authority, Port, Process, TIMEOUT, eventually, http};

/// An etcd cluster on loopback.
#[derive(Debug)]
pub struct Etcd {
    members: Vec<Member>,
    frozen: Option<usize>,
    _data: TempDir,
}

impl Etcd {
    /// Starts a cluster of one member.
    pub fn start() -> Self {
        Self::cluster(1)
    }

    /// Starts `size` members, and returns once each of them serves. Three survive a frozen leader.
    pub fn cluster(size: usize) -> Self {
        Self::start_with(size, None)
    }

    /// Starts one member, whose [`url`](Self::url) speaks TLS and asks for a client certificate.
    pub fn with_tls(authority: &Authority) -> Self {
        Self::start_with(1, Some(authority))
    }

    fn start_with(size: usize, authority: Option<&Authority>) -> Self {
        let data = tempfile::tempdir().expect("a folder for etcd's data");
        let ports: Vec<_> = (0..size).map(|_| Ports::reserve()).collect();
        let roster: Vec<_> = ports.iter().map(Ports::roster_entry).collect();
        let roster = roster.join(",");
        let launch = |ports| Member::launch(ports, &roster, data.path(), authority);
        let members: Vec<_> = ports.into_iter().map(launch).collect();
        eventually(TIMEOUT, || members.iter().all(Member::is_healthy));
        Self {
            members,
            frozen: None,
            _data: data,
        }
    }

    /// Each member's client address.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.members.iter().map(Member::endpoint).collect()
    }

    /// `etcd://127.0.0.1:PORT,127.0.0.1:PORT,…`.
    pub fn url(&self) -> String {
        let endpoint = |member: &Member| match &member.tls_port {
            Some(port) => format!("https://{}", port.address()),
            None => member.endpoint().to_string(),
        };
        let endpoints: Vec<_> = self.members.iter().map(endpoint).collect();
        format!("etcd://{}", endpoints.join(","))
    }

    /// The client address of the member that leads, waiting for an election if none does.
    pub fn leader(&self) -> SocketAddr {
        self.members[self.leader_index()].endpoint()
    }

    /// Freezes the leader, and returns its client address without waiting for a successor.
    pub fn freeze_leader(&mut self) -> SocketAddr {
        assert!(self.frozen.is_none(), "a member is frozen already");
        let index = self.leader_index();
        self.frozen = Some(index);
        self.members[index].process.freeze();
        self.members[index].endpoint()
    }

    /// Lets the frozen member go on.
    pub fn thaw(&mut self) {
        let index = self.frozen.take().expect("a member is frozen");
        self.members[index].process.thaw();
    }

    /// The part of the leader's database that its keys and their history take.
    pub fn bytes_in_use(&self) -> u64 {
        let status = http::json(self.leader(), "POST /v3/maintenance/status", "{}");
        let status = status.expect("etcd's status");
        let bytes = status["dbSizeInUse"]
            .as_str()
            .and_then(|it| it.parse().ok());
        bytes.expect("the status has a size")
    }

    /// Whether the keys can still be read as they were at `revision`.
    pub fn has_revision(&self, revision: u64) -> bool {
        let range = format!(r#"{{"key":"AA==","revision":{revision}}}"#);
        let reply = http::json(self.leader(), "POST /v3/kv/range", &range);
        reply.is_ok_and(|reply| reply["header"].is_object())
    }

    fn leader_index(&self) -> usize {
        let mut leader = None;
        eventually(TIMEOUT, || {
            leader = (0..self.members.len())
                .find(|&index| self.frozen != Some(index) && self.members[index].leads());
            leader.is_some()
        });
        leader.expect("a member leads")
    }
}

#[derive(Debug)]
struct Member {
    process: Process,
    ports: Ports,
    tls_port: Option<Port>,
}

impl Member {
    fn launch(ports: Ports, roster: &str, data: &Path, authority: Option<&Authority>) -> Self {
        let (name, mut client, peer) = (ports.name(), url(&ports.client), url(&ports.peer));
        let mut command = Command::new("etcd");
        let tls_port = authority.map(|authority| {
            let port = Port::reserve();
            client += &format!(",https://{}", port.address());
            command.args([
                "--client-cert-auth",
                "--trusted-ca-file",
                &authority.path("ca.pem"),
            ]);
            command.args(["--cert-file", &authority.path("server.pem")]);
            command.args(["--key-file", &authority.path("server.key")]);
            port
        });
        command.args(["--name", &name, "--initial-cluster", roster]);
        command.args([
            "--listen-client-urls",
            &client,
            "--advertise-client-urls",
            &client,
        ]);
        command.args([
            "--listen-peer-urls",
            &peer,
            "--initial-advertise-peer-urls",
            &peer,
        ]);
        command
            .arg("--unsafe-no-fsync")
            .arg("--data-dir")
            .arg(data.join(name));
        let process = Process::spawn_packaged(command, "etcd-server");
        Self {
            process,
            ports,
            tls_port,
        }
    }

    fn endpoint(&self) -> SocketAddr {
        self.ports.client.address()
    }

    fn is_healthy(&self) -> bool {
        http::json(self.endpoint(), "GET /health", "").is_ok_and(|reply| reply["health"] == "true")
    }

    fn leads(&self) -> bool {
        http::json(self.endpoint(), "POST /v3/maintenance/status", "{}").is_ok_and(|status| {
            status["leader"].is_string() && status["leader"] == status["header"]["member_id"]
        })
    }
}

#[derive(Debug)]
struct Ports {
    client: Port,
    peer: Port,
}

impl Ports {
    fn reserve() -> Self {
        Self {
            client: Port::reserve(),
            peer: Port::reserve(),
        }
    }

    fn name(&self) -> String {
        format!("member-{}", self.client.number())
    }

    fn roster_entry(&self) -> String {
        format!("{}={}", self.name(), url(&self.peer))
    }
}

fn url(port: &Port) -> String {
    format!("http://{}", port.address())
}
