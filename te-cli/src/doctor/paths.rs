//! The matrix of paths from this host's NICs to a peer's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::{Duration, Instant},
};

use serde::{Serialize, Serializer};
use te_net::text::escaped;
use transfer_engine::{Engine, PathState, PathStatus, Peer};

use super::findings::Findings;
use crate::latency::microseconds;

/// A connection's first probe is slow, and a Mooncake peer may drop a good path's first try.
const PROBES: usize = 16;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// By local NIC, and then by remote NIC.
#[derive(Debug, Default, Serialize)]
pub(super) struct PathMatrix(Vec<Path>);

#[derive(Debug, Serialize)]
struct Path {
    local: String,
    remote: String,
    #[serde(serialize_with = "by_name")]
    state: PathState,
    /// The shortest of its probes.
    latency_us: Option<f64>,
    reason: Option<String>,
}

impl PathMatrix {
    /// Probes the paths of `engine`, which has only `peer` open, until each has had its verdict.
    pub(super) async fn probe(engine: &Engine, peer: &Peer, timeout: Duration) -> Self {
        let has_verdict = |it: &PathStatus| matches!(it.state, PathState::Live | PathState::Down);
        let (started, mut probes) = (Instant::now(), 0);
        let mut paths = engine.paths();
        while probes < PROBES && started.elapsed() < timeout {
            peer.submit(Vec::new()).await;
            tokio::time::sleep(PROBE_INTERVAL).await;
            for (path, mut latest) in paths.iter_mut().zip(engine.paths()) {
                latest.latency = latest.latency.map(|it| it.min(path.latency.unwrap_or(it)));
                *path = latest;
            }
            probes += usize::from(paths.iter().all(has_verdict));
        }
        let path = |status: PathStatus| Path {
            local: status.local_nic,
            remote: status.remote_nic,
            state: status.state,
            latency_us: status.latency.map(microseconds),
            reason: status.reason,
        };
        Self(paths.into_iter().map(path).collect())
    }

    pub(super) fn has_live_path(&self) -> bool {
        self.0.iter().any(Path::is_live)
    }

    /// For a matrix with a live path. With none, the transport as a whole is the finding.
    pub(super) fn judge(&self, findings: &mut Findings) {
        let mut is_connected = BTreeMap::<_, bool>::new();
        for path in &self.0 {
            for nic in [("this host", &path.local), ("the peer", &path.remote)] {
                *is_connected.entry(nic).or_default() |= path.is_live();
            }
        }
        is_connected.retain(|_, is_connected| !*is_connected);
        for (host, nic) in is_connected.keys() {
            findings.warning(
                format!("{nic} on {host} has no live path, so its bandwidth is lost"),
                "Check its cable, its address and its switch port, or leave it out with --device_name.",
            );
        }
        let dead = self.0.iter().filter(|path| !path.is_live()).count();
        if dead > 0 && is_connected.is_empty() {
            findings.note(
                format!("{dead} of {} paths are dead, but every NIC has a live one", self.0.len()),
                "Nothing to do if each rail is a network of its own. Otherwise check the routes between them.",
            );
        }
    }
}

impl Path {
    fn is_live(&self) -> bool {
        self.state == PathState::Live
    }

    fn cell(&self) -> String {
        match self.latency_us {
            Some(latency) => format!("{} {latency:.1} µs", self.state),
            None => self.state.to_string(),
        }
    }
}

fn by_name<S: Serializer>(state: &PathState, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(state)
}

impl fmt::Display for PathMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Vec::new();
        for row in self.0.chunk_by(|path, next| path.local == next.local) {
            if table.is_empty() {
                let remotes = row.iter().map(|path| escaped(&path.remote));
                table.push(Vec::from_iter(
                    ["from / to".to_owned()].into_iter().chain(remotes),
                ));
            }
            let cells = row.iter().map(Path::cell);
            table.push([row[0].local.clone()].into_iter().chain(cells).collect());
        }
        let width = |column| {
            let cells = table.iter().filter_map(|row: &Vec<String>| row.get(column));
            cells
                .map(|cell: &String| cell.chars().count())
                .max()
                .unwrap_or(0)
        };
        for row in &table {
            let mut line = String::new();
            for (column, cell) in row.iter().enumerate() {
                line += cell;
                line += &" ".repeat(width(column) - cell.chars().count() + 3);
            }
            writeln!(f, "    {}", line.trim_end())?;
        }
        let reasons: BTreeSet<_> = self.0.iter().filter_map(|it| it.reason.as_ref()).collect();
        (reasons.iter()).try_for_each(|reason| writeln!(f, "    down: {}", escaped(reason)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(live: &[(&str, &str)]) -> PathMatrix {
        let path = |pair @ (local, remote): (&str, &str)| {
            let is_live = live.contains(&pair);
            Path {
                local: local.to_owned(),
                remote: remote.to_owned(),
                state: if is_live {
                    PathState::Live
                } else {
                    PathState::Down
                },
                latency_us: is_live.then_some(2.5),
                reason: (!is_live).then(|| "refused\x1b[2J".to_owned()),
            }
        };
        PathMatrix(
            [("a0", "b0"), ("a0", "b1"), ("a1", "b0"), ("a1", "b1")]
                .map(path)
                .into(),
        )
    }

    #[test]
    fn dead_paths_are_a_warning_only_if_they_leave_a_nic_unused() {
        let judged = |live| {
            let mut findings = Findings::default();
            matrix(live).judge(&mut findings);
            findings.to_string()
        };
        let rails = judged(&[("a0", "b0"), ("a1", "b1")]);
        assert!(
            rails.contains("2 of 4 paths") && !rails.contains("warning"),
            "{rails}"
        );
        let lopsided = judged(&[("a0", "b0"), ("a1", "b0")]);
        assert!(lopsided.contains("warning  b1 on the peer"), "{lopsided}");
        assert_eq!(lopsided.matches("warning").count(), 1);
    }

    #[test]
    fn the_table_lines_up_and_a_peers_words_stay_text() {
        let table = matrix(&[("a0", "b0"), ("a1", "b1")]).to_string();
        assert_eq!(
            Vec::from_iter(table.lines().map(str::trim_start)),
            [
                "from / to   b0            b1",
                "a0          live 2.5 µs   down",
                "a1          down          live 2.5 µs",
                r"down: refused\x1b[2J",
            ]
        );
    }
}
