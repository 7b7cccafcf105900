//! The processes of a run, all on loopback, and their signs of life.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use te_testkit::{Port, Redis};

use crate::board::{Board, Counter};
use crate::disks::Disks;
use crate::member::Member;
use crate::schedule::Kind;

pub(crate) const MASTERS: usize = 3;
pub(crate) const DONORS: usize = 4;
pub(crate) const WRITERS: usize = 3;
pub(crate) const CLIENTS: usize = WRITERS + 2;
/// Of each client. Each transport has a writer that gets killed, and a client that survives.
pub(crate) const PROTOCOLS: [&str; CLIENTS] = ["local,tcp", "local,tcp", "tcp", "tcp", "local,tcp"];
pub(crate) const LEADER_LEASE: Duration = Duration::from_secs(1);

/// Short timers, so that short faults outlast them.
const MASTER_FLAGS: &str = "master --default_kv_lease_ttl=100ms --read_guard=500ms \
    --put_start_discard_timeout_sec=1s --client_ttl=3s";
/// Together, about a quarter of what the keys and their copies would take.
const DONOR_FLAGS: &str = "node --protocol=local,tcp --capacity=16MiB --hand-over-timeout=2s";
/// Small enough to fill, so that objects are still evicted.
const DISK_FLAG: &str = "--disk-capacity=8MiB";
const LEADER_KEY: &str = "mooncake/masters/chaos/leader";

pub(crate) struct Cluster {
    pub(crate) members: Vec<Member>,
    pub(crate) board: &'static Board,
    /// Dropped after the members.
    pub(crate) disks: Disks,
    board_path: PathBuf,
    kvferry: PathBuf,
    masters: [MasterPorts; MASTERS],
    donors: [Port; DONORS],
    redis: Redis,
    pulse_taken: Instant,
}

struct MasterPorts {
    rpc: Port,
    admin: Port,
    answers: u64,
    /// Its counts of bytes loaded and of failures, as last read.
    disk_counts: [u64; 2],
}

impl Cluster {
    /// A cluster with no members yet.
    pub(crate) fn new(kvferry: PathBuf) -> Result<Self> {
        let (board, board_path) = Board::create()?;
        Ok(Self {
            members: Vec::new(),
            board,
            disks: Disks::new()?,
            board_path,
            kvferry,
            masters: std::array::from_fn(|_| MasterPorts {
                rpc: Port::reserve(),
                admin: Port::reserve(),
                answers: 0,
                disk_counts: [0; 2],
            }),
            donors: std::array::from_fn(|_| Port::reserve()),
            redis: Redis::start(),
            pulse_taken: Instant::now(),
        })
    }

    pub(crate) fn add_master(&mut self, index: usize) {
        let MasterPorts { rpc, admin, .. } = &self.masters[index];
        let (url, rpc, admin) = (self.url(), rpc.number(), admin.number());
        let words = format!(
            "{MASTER_FLAGS} --leader_lease={LEADER_LEASE:?} --election={url} \
             --rpc_port={rpc} --metrics_port={admin}"
        );
        self.add_server(Kind::Master, index, words, None);
    }

    pub(crate) fn add_donor(&mut self, index: usize) {
        let (url, name) = (self.url(), self.donors[index].address());
        let words = format!("{DONOR_FLAGS} --master={url} --local_server_name={name}");
        self.add_server(Kind::Donor, index, words, self.disks.folder_of(index));
    }

    pub(crate) fn add_client(&mut self, client: usize, mut seeds: Rng) -> Result<()> {
        let (program, board, url) = (
            std::env::current_exe()?,
            self.board_path.clone(),
            self.url(),
        );
        let donors = self.donors.each_ref().map(|it| it.address().to_string());
        let command = move || {
            let mut command = bare_command(&program);
            command.arg("load").arg(&board).arg(&url);
            command.args([client.to_string(), seeds.u64(..).to_string()]);
            command.args(&donors);
            command
        };
        self.members.push(match client.checked_sub(WRITERS) {
            None => Member::start(Kind::Writer, client, command),
            Some(index) => Member::start(Kind::Reader, index, command),
        });
        Ok(())
    }

    /// The running members of `kind`. Of the masters, only the leader is worth a fault.
    pub(crate) fn targets(&mut self, kind: Kind) -> Vec<&mut Member> {
        let leader = (kind == Kind::Master).then(|| self.leader());
        let is_target = |member: &&mut Member| {
            member.kind == kind
                && member.is_running()
                && leader.is_none_or(|leader| leader == Some(member.index))
        };
        self.members.iter_mut().filter(is_target).collect()
    }

    /// Ends the faults that are over, and fails on a member that has died or hangs.
    pub(crate) fn tend(&mut self) -> Result<()> {
        self.each(Member::tend)?;
        let elapsed = self.pulse_taken.elapsed();
        if elapsed < Duration::from_secs(1) {
            return Ok(());
        }
        self.pulse_taken = Instant::now();
        for member in self.members.iter().filter(|it| it.is_running()) {
            if member.kind == Kind::Master {
                self.masters[member.index].scrape(self.board);
            }
        }
        let mut pulses = self.pulses().into_iter();
        self.each(|member| member.take_pulse(&pulses.next().unwrap_or_default(), elapsed))
    }

    /// For each member, the counts that rise while it works.
    pub(crate) fn pulses(&self) -> Vec<Vec<u64>> {
        let lanes = |client: usize| self.board.lanes[client].iter().map(Counter::get).collect();
        let pulses = |member: &Member| match member.kind {
            Kind::Master => vec![self.masters[member.index].answers],
            Kind::Donor => vec![self.board.donors[member.index].get()],
            Kind::Writer => lanes(member.index),
            Kind::Reader => lanes(WRITERS + member.index),
        };
        self.members.iter().map(pulses).collect()
    }

    /// Runs `step` on each member, and names the one that fails.
    pub(crate) fn each(&mut self, mut step: impl FnMut(&mut Member) -> Result<()>) -> Result<()> {
        (self.members.iter_mut()).try_for_each(|member| step(member).with_context(|| member.name()))
    }

    fn add_server(&mut self, kind: Kind, index: usize, words: String, disk: Option<PathBuf>) {
        let kvferry = self.kvferry.clone();
        self.members.push(Member::start(kind, index, move || {
            let mut command = bare_command(&kvferry);
            command.args(words.split_whitespace());
            if let Some(folder) = &disk {
                command.args([DISK_FLAG, "--disk-dir"]).arg(folder);
            }
            command
        }));
    }

    fn leader(&self) -> Option<usize> {
        let record = self.redis.cli(&["GET", LEADER_KEY]);
        (self.masters.iter()).position(|it| record.contains(&it.rpc.address().to_string()))
    }

    fn url(&self) -> String {
        format!("{}?cluster=chaos", self.redis.url())
    }
}

impl MasterPorts {
    /// A master that is killed takes its last second's counts along.
    fn scrape(&mut self, board: &Board) {
        let Ok(page) = ask_metrics(self.admin.address()) else {
            return;
        };
        self.answers += 1;
        let counts = [
            ("master_disk_loaded_bytes_total ", &board.bytes_loaded),
            ("master_disk_failures_total ", &board.disk_failures),
        ];
        for ((name, total), seen) in counts.into_iter().zip(&mut self.disk_counts) {
            let value = page
                .lines()
                .find_map(|it| it.strip_prefix(name)?.parse().ok());
            let value: u64 = value.unwrap_or(0);
            total.add(value.saturating_sub(*seen));
            *seen = value;
        }
    }
}

/// The user's variables could name a real cluster's metadata store.
fn bare_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    let kept = std::env::vars_os().filter(|(name, _)| name == "KVFERRY_LOG");
    command.env_clear().envs(kept);
    command
}

fn ask_metrics(admin: SocketAddr) -> io::Result<String> {
    const PATIENCE: Duration = Duration::from_millis(200);
    let mut stream = TcpStream::connect_timeout(&admin, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    io::read_to_string(stream)
}
