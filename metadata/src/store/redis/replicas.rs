//! The replicas of a redis primary, any of which a failover may promote behind its back.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use ::redis::InfoDict;

/// Replicas report once a second.
const MAX_LAG_SECONDS: u64 = 1;
/// How long a replica that has left is watched. Its address may go to a stranger later.
const SUSPICION: Duration = Duration::from_secs(600);
const MAX_REPLICAS: usize = 64;

/// A host and a port.
pub(crate) type Address = (String, u16);

#[derive(Debug, Default)]
pub(crate) struct Replicas {
    primary: String,
    /// Since when each has been out of step.
    known: HashMap<Address, Option<Instant>>,
}

impl Replicas {
    /// Takes in the `INFO` of the server whose run id is `primary`.
    pub(crate) fn update(&mut self, now: Instant, primary: &str, info: &InfoDict) {
        if self.primary != primary {
            self.primary = primary.to_owned();
            self.known.clear();
        }
        let lines = (0..).map_while(|index| info.get::<String>(&format!("slave{index}")));
        let listed: HashMap<_, _> = lines.filter_map(|line| parse(&line)).collect();
        self.known
            .retain(|_, since| now - *since.get_or_insert(now) < SUSPICION);
        for (address, is_in_step) in listed {
            if self.known.len() < MAX_REPLICAS || self.known.contains_key(&address) {
                self.known.insert(address, (!is_in_step).then_some(now));
            }
        }
    }

    pub(crate) fn in_step(&self) -> usize {
        self.known.values().filter(|since| since.is_none()).count()
    }

    /// Those that may have been promoted.
    pub(crate) fn suspects(&self) -> Vec<Address> {
        let suspects = self.known.iter().filter(|(_, since)| since.is_some());
        suspects.map(|(address, _)| address.clone()).collect()
    }

    /// Keeps watching one that has been promoted.
    pub(crate) fn convict(&mut self, now: Instant, address: Address) {
        self.known.insert(address, Some(now));
    }
}

/// The address in `ip=::1,port=6380,state=online,offset=7,lag=0`, and whether it is in step.
fn parse(line: &str) -> Option<(Address, bool)> {
    let fields: HashMap<_, _> = line
        .split(',')
        .filter_map(|it| it.split_once('='))
        .collect();
    let address = (
        fields.get("ip")?.to_string(),
        fields.get("port")?.parse().ok()?,
    );
    let lag = fields.get("lag").and_then(|lag| lag.parse::<u64>().ok());
    let is_online = fields.get("state") == Some(&"online");
    Some((
        address,
        is_online && lag.is_some_and(|lag| lag <= MAX_LAG_SECONDS),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_lags_or_leaves_is_suspected_for_a_while() {
        let line =
            |index, lag| format!("slave{index}:ip=::1,port={index},state=online,lag={lag}\n");
        let (mut replicas, start) = (Replicas::default(), Instant::now());
        let mut see = |after, primary, info: String| {
            replicas.update(start + after, primary, &InfoDict::new(&info));
            (replicas.in_step(), replicas.suspects())
        };
        let second = vec![("::1".to_owned(), 1)];
        assert_eq!(
            see(Duration::ZERO, "a", line(0, 0) + &line(1, 1)),
            (2, vec![])
        );
        assert_eq!(see(SUSPICION, "a", line(0, 0)), (1, second.clone()));
        assert_eq!(see(SUSPICION * 2, "a", line(0, 0)), (1, vec![]));
        assert_eq!(
            see(SUSPICION * 2, "a", line(0, 0) + &line(1, 2)),
            (1, second)
        );
        assert_eq!(see(SUSPICION * 2, "b", String::new()), (0, vec![]));
    }
}
