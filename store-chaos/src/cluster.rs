//! The processes of a run, all on loopback, and their signs of life.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;
use te_testkit::{Port, Redis};

use crate::board::{Board, Counter};
use crate::member::Member;
use crate::schedule::Kind;

pub(crate) const MASTERS: usize = 3;
pub(crate) const DONORS: usize = 4;
pub(crate) const WRITERS: usize = 2;
pub(crate) const CLIENTS: usize = WRITERS + 2;
pub(crate) const LEADER_LEASE: Duration = Duration::from_secs(1);

/// Short timers, so that short faults outlast them.
const MASTER_FLAGS: &str = "master --default_kv_lease_ttl=100ms --read_guard=500ms \
    --put_start_discard_timeout_sec=1s --client_ttl=3s";
/// Together, about a third of what the keys and their copies would take.
const DONOR_FLAGS: &str = "node --protocol=tcp --capacity=16MiB --hand-over-timeout=2s";
const LEADER_KEY: &str = "mooncake/masters/chaos/leader";

pub(crate) struct Cluster {
    pub(crate) members: Vec<Member>,
    pub(crate) board: &'static Board,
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
}

impl Cluster {
    /// A cluster with no members yet.
    pub(crate) fn new(kvferry: PathBuf) -> Result<Self> {
        let (board, board_path) = Board::create()?;
        Ok(Self {
            members: Vec::new(),
            board,
            board_path,
            kvferry,
            masters: std::array::from_fn(|_| MasterPorts {
                rpc: Port::reserve(),
                admin: Port::reserve(),
                answers: 0,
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
        self.add_server(Kind::Master, index, words);
    }

    pub(crate) fn add_donor(&mut self, index: usize) {
        let (url, name) = (self.url(), self.donors[index].address());
        let words = format!("{DONOR_FLAGS} --master={url} --local_server_name={name}");
        self.add_server(Kind::Donor, index, words);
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
                let master = &mut self.masters[member.index];
                master.answers += u64::from(ask_health(master.admin.address()).is_ok());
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

    fn add_server(&mut self, kind: Kind, index: usize, words: String) {
        let kvferry = self.kvferry.clone();
        self.members.push(Member::start(kind, index, move || {
            let mut command = bare_command(&kvferry);
            command.args(words.split_whitespace());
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

/// The user's variables could name a real cluster's metadata store.
fn bare_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    let kept = std::env::vars_os().filter(|(name, _)| name == "KVFERRY_LOG");
    command.env_clear().envs(kept);
    command
}

fn ask_health(admin: SocketAddr) -> io::Result<()> {
    const PATIENCE: Duration = Duration::from_millis(200);
    let mut stream = TcpStream::connect_timeout(&admin, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
    stream.read_exact(&mut [0])
}
