//! The processes of a run, all on loopback, and their signs of progress.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use te_testkit::{Port, Redis, StateHome};

use crate::board::{Board, Counter};
use crate::disks::Disks;
use crate::member::Member;
use crate::schedule::Kind;

pub(crate) const DONORS: usize = 4;
pub(crate) const WRITERS: usize = 3;
pub(crate) const CLIENTS: usize = WRITERS + 2;
/// Of each client. Each transport has a writer that gets killed, and a client that survives.
pub(crate) const PROTOCOLS: [&str; CLIENTS] = ["local,tcp", "local,tcp", "tcp", "tcp", "local,tcp"];
/// The default.
pub(crate) const LEADER_LEASE: Duration = Duration::from_secs(2);

/// Together, about a quarter of what the keys and their copies would take.
const DONOR_FLAGS: &str = "node --protocol=local,tcp --capacity=16MiB";
/// Small enough to fill, so that objects are still evicted.
const DISK_FLAG: &str = "--disk-capacity=8MiB";
const LEADER_KEY: &str = "mooncake/masters/chaos/leader";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Topology {
    /// Three masters that redis elects
    Elected,
    /// One master, with its state in a folder
    Lone,
}

pub(crate) struct Cluster {
    pub(crate) topology: Topology,
    pub(crate) members: Vec<Member>,
    pub(crate) board: &'static Board,
    /// Dropped after the members.
    pub(crate) disks: Disks,
    pub(crate) state: Rc<StateHome>,
    pub(crate) redis: Option<Redis>,
    board_path: PathBuf,
    kvferry: PathBuf,
    masters: Vec<MasterPorts>,
    donors: [Port; DONORS],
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
    pub(crate) fn new(kvferry: PathBuf, topology: Topology) -> Result<Self> {
        let (board, board_path) = Board::create()?;
        let is_elected = topology == Topology::Elected;
        let master = |_| MasterPorts {
            rpc: Port::reserve(),
            admin: Port::reserve(),
            answers: 0,
            disk_counts: [0; 2],
        };
        Ok(Self {
            topology,
            members: Vec::new(),
            board,
            disks: Disks::new()?,
            board_path,
            kvferry,
            state: Rc::new(StateHome::create()),
            masters: (0..if is_elected { 3 } else { 1 }).map(master).collect(),
            donors: std::array::from_fn(|_| Port::reserve()),
            redis: is_elected.then(Redis::start),
            pulse_taken: Instant::now(),
        })
    }

    pub(crate) fn master_count(&self) -> usize {
        self.masters.len()
    }

    pub(crate) fn add_master(&mut self, index: usize) {
        let MasterPorts { rpc, admin, .. } = &self.masters[index];
        let (rpc, admin) = (rpc.number(), admin.number());
        let mut words = format!("master --rpc_port={rpc} --metrics_port={admin}");
        if self.topology == Topology::Elected {
            words += &format!(" --election={}", self.url());
        }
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
            let mut command = Command::new(&program);
            command.env_clear().envs(log_filter());
            command.arg("load").arg(&board).arg(&url);
            command.args([client.to_string(), seeds.u64(..).to_string()]);
            command.args(&donors);
            command
        };
        self.members.push(match client.checked_sub(WRITERS) {
            None => Member::start(Kind::Writer, client, client == 0, command),
            Some(index) => Member::start(Kind::Reader, index, index == 0, command),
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
        let (kvferry, state) = (self.kvferry.clone(), self.state.clone());
        // A power cut spares no server.
        let is_survivor = index == 0 && self.topology == Topology::Elected;
        self.members
            .push(Member::start(kind, index, is_survivor, move || {
                let mut command = Command::new(&kvferry);
                command.env_clear().env("KVFERRY_START_TIMEOUT", "10s");
                if kind == Kind::Master {
                    command = state.command(&kvferry);
                }
                command.envs(log_filter()).args(words.split_whitespace());
                if let Some(folder) = &disk {
                    command.args([DISK_FLAG, "--disk-dir"]).arg(folder);
                }
                command
            }));
    }

    fn leader(&self) -> Option<usize> {
        let Some(redis) = &self.redis else {
            return Some(0);
        };
        let record = redis.cli(&["GET", LEADER_KEY]);
        (self.masters.iter()).position(|it| record.contains(&it.rpc.address().to_string()))
    }

    fn url(&self) -> String {
        match &self.redis {
            Some(redis) => format!("{}?cluster=chaos", redis.url()),
            None => self.masters[0].rpc.address().to_string(),
        }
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

/// The one variable that is passed on. Others could name a real cluster's metadata store.
fn log_filter() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| name == "KVFERRY_LOG")
}

fn ask_metrics(admin: SocketAddr) -> io::Result<String> {
    const TIMEOUT: Duration = Duration::from_millis(200);
    let mut stream = TcpStream::connect_timeout(&admin, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    io::read_to_string(stream)
}
