//! The server around the real core: its timers, its connections and its part in the election.

use std::mem;
use std::time::Duration;

use store_master::simulation::{self as core, Core, Output, SessionId};
use store_protocol::{Amendment, Call, DonorIdentity, FromMaster, Reason, Reply, ToMaster, micros};

use crate::election::{LEASE, Term};
use crate::network::{ConnectionId, Frame};
use crate::scenario::{Keeping, pick};
use crate::world::{Event, Input, Node, World, ms};
use crate::{Checked, Safeguard, Seen};

const CAMPAIGN_PAUSE: Duration = ms(400);

/// What a correct wall clock reads when the simulation starts.
const WALL_CLOCK: Duration = Duration::from_secs(1_800_000_000);

#[derive(Default)]
pub(crate) struct Master {
    reign: Option<Reign>,
}

struct Reign {
    core: Core,
    term: Term,
    started: Duration,
    /// Its clock's rate, in thousandths.
    pace: u32,
    /// What the core has decided and the server has yet to do.
    outbox: Vec<Output>,
    awaits_background_work: bool,
}

#[derive(Debug)]
pub(crate) enum MasterEvent {
    Campaign,
    During(Term, Duty),
}

#[derive(Debug)]
pub(crate) enum Duty {
    Tick,
    Background,
    Flush,
    Renew,
    Renewed { until: Duration },
    Saved,
    Refused(DonorIdentity),
}

impl Master {
    pub(crate) fn term(&self) -> Option<Term> {
        self.reign.as_ref().map(|reign| reign.term)
    }

    pub(crate) fn core(&self) -> Option<&Core> {
        self.reign.as_ref().map(|reign| &reign.core)
    }
}

impl Reign {
    fn clock(&self, now: Duration) -> Duration {
        (now - self.started) * self.pace / 1000
    }
}

/// The part of a lease that a master counts on, which allows for its slow clock.
fn trusted_lease() -> Duration {
    LEASE - LEASE / 64
}

impl World {
    pub(crate) fn start_master(&mut self, at: usize) {
        let Some(stored) = self.campaign(at) else {
            let input = Input::Master(MasterEvent::Campaign);
            return self.tell(Node::Master(at), CAMPAIGN_PAUSE, input);
        };
        let term = self.registry.term;
        self.oracle.reign_began(term, &stored);
        let is_leased =
            self.scenario.keeping == Keeping::Election && self.has(Safeguard::LeaderLease);
        let leads_until = match is_leased {
            true => trusted_lease(),
            false => Duration::MAX,
        };
        let lag = pick(&mut self.rng, [0, 0, 30_000, 3_600_000]);
        let clock = micros(WALL_CLOCK + self.now - self.up_to(ms(lag)));
        self.trace(format_args!(
            "Master({at}) begins term {term} at {clock} with {stored:?}"
        ));
        let mut config = self.scenario.config.clone();
        config.disk_grace *= u32::from(self.has(Safeguard::Grace));
        let core = Core::new(config, clock, stored, leads_until);
        let tick = core.tick();
        self.masters[at].reign = Some(Reign {
            core,
            term,
            started: self.now,
            pace: pick(&mut self.rng, [1000, 999, 995]),
            outbox: Vec::new(),
            awaits_background_work: false,
        });
        self.assign(at, tick, Duty::Tick);
        if self.scenario.keeping == Keeping::Election {
            self.assign(at, LEASE / 3, Duty::Renew);
        }
    }

    pub(crate) fn end_reign(&mut self, at: usize) {
        if let Some(reign) = self.masters[at].reign.take() {
            self.oracle.reign_ended(reign.term);
        }
    }

    pub(crate) fn master_takes(&mut self, at: usize, input: Input) -> Checked {
        self.flush(at);
        match input {
            Input::Readable(connection) => return self.serve(at, connection),
            Input::Master(MasterEvent::Campaign) => self.start_master(at),
            Input::Master(MasterEvent::During(term, duty)) => {
                if self.masters[at].term() == Some(term) {
                    return self.attend(at, duty);
                }
            }
            other => unreachable!("{other:?} for a master"),
        }
        Ok(())
    }

    fn serve(&mut self, at: usize, connection: ConnectionId) -> Checked {
        let session = SessionId(connection as u64);
        match self.receive(Node::Master(at), connection) {
            Some(Frame::Call(ToMaster {
                call: Some(Call::Hello(hello)),
                ..
            })) => {
                let welcome = self.reign(at).core.open(session, &hello.caller);
                let welcome = welcome.map_or_else(Reply::Refusal, Reply::Welcome);
                self.reply(connection, FromMaster::new(0, welcome));
                Ok(())
            }
            Some(Frame::Call(call)) => self.handle(at, core::Event::Received(session, call)),
            Some(_) => self.handle(at, core::Event::Closed(session)),
            None => Ok(()),
        }
    }

    fn attend(&mut self, at: usize, duty: Duty) -> Checked {
        let event = match duty {
            Duty::Flush => return Ok(()),
            Duty::Renew => {
                self.renew(at);
                return Ok(());
            }
            Duty::Tick => {
                let tick = self.reign(at).core.tick();
                self.assign(at, tick, Duty::Tick);
                core::Event::Tick
            }
            Duty::Background => {
                self.reign(at).awaits_background_work = false;
                core::Event::Background
            }
            Duty::Renewed { until } => core::Event::Leads { until },
            Duty::Saved => core::Event::RosterSaved,
            Duty::Refused(donor) => core::Event::Refused(donor),
        };
        self.trace(format_args!("Master({at}) takes {event:?}"));
        self.handle(at, event)
    }

    fn renew(&mut self, at: usize) {
        let now = self.now;
        let reign = self.reign(at);
        let (term, until) = (reign.term, reign.clock(now) + trusted_lease());
        if self.renew_lease(at, term) && self.has(Safeguard::LeaderLease) {
            let delay = self.registry_delay();
            self.assign(at, delay, Duty::Renewed { until });
        }
        self.assign(at, LEASE / 3, Duty::Renew);
    }

    fn handle(&mut self, at: usize, event: core::Event) -> Checked {
        let reign = self.masters[at].reign.as_mut().expect("a core");
        let term = reign.term;
        self.oracle.heard(term, &event);
        let outputs = reign.core.handle(reign.clock(self.now), event);
        reign.outbox.extend(outputs);
        let has_background_work = reign.core.has_background_work()
            && !mem::replace(&mut reign.awaits_background_work, true);

        let outbox = &self.masters[at].reign.as_ref().expect("a core").outbox;
        for output in outbox {
            self.trace(format_args!("  decides {output:?}"));
        }
        self.oracle.decided(term, outbox)?;
        let has_decided = !outbox.is_empty();
        if has_background_work {
            let delay = self.latency();
            self.assign(at, delay, Duty::Background);
        }
        if has_decided && self.mishap(1) && self.rng.bool() {
            self.coverage.count(Seen::StallBeforeSending);
            let stall = self.stall(Node::Master(at));
            self.assign(at, stall, Duty::Flush);
        } else {
            self.flush(at);
        }
        Ok(())
    }

    fn flush(&mut self, at: usize) {
        let Some(reign) = &mut self.masters[at].reign else {
            return;
        };
        let (node, term) = (Node::Master(at), reign.term);
        for output in mem::take(&mut reign.outbox) {
            match output {
                Output::Send(session, mut message) => {
                    match &mut message.reply {
                        Some(Reply::Orders(orders)) => {
                            (orders.amendment.iter_mut()).for_each(|it| self.censor(it))
                        }
                        Some(Reply::Refusal(it)) if it.reason() == Reason::Unconfirmed => {
                            self.coverage.count(Seen::Unconfirmed)
                        }
                        _ => {}
                    }
                    self.reply(session.0 as usize, message);
                }
                Output::Close(session) => self.close(node, session.0 as usize),
                Output::Evicted { objects, .. } => self.coverage[Seen::Eviction] += objects,
                Output::Probe(donor) => self.probe(at, donor),
                Output::Save(mut amendment) => {
                    self.censor(&mut amendment);
                    let delay = self.cut_for(node, Node::Registry) + self.registry_delay();
                    self.after(delay, Event::Save(at, term, amendment));
                }
                Output::Deposed => {
                    self.coverage.count(Seen::Deposed);
                    self.end_reign(at);
                    return self.exit(node, Duration::ZERO);
                }
            }
        }
    }

    fn censor(&self, amendment: &mut Amendment) {
        if !self.has(Safeguard::MissedWrites) {
            amendment.missed.clear();
        }
    }

    /// A host that is up, and in reach, refuses connections to a process that has ended.
    fn probe(&mut self, at: usize, donor: DonorIdentity) {
        let host = self.donor_at(&donor.address);
        let is_in_reach = self.cut_for(Node::Master(at), Node::Donor(host)).is_zero();
        if is_in_reach && self.engines[host].incarnation == 0 && !self.mishap(50) {
            self.coverage.count(Seen::DeathProbed);
            let delay = self.latency();
            self.assign(at, delay, Duty::Refused(donor));
        }
    }

    /// A save reaches the registry, whatever has become of its master.
    pub(crate) fn save_arrives(&mut self, at: usize, term: Term, amendment: Amendment) {
        if self.save_roster(term, amendment) && self.masters[at].term() == Some(term) {
            let delay = self.registry_delay();
            self.assign(at, delay, Duty::Saved);
        }
    }

    fn registry_delay(&mut self) -> Duration {
        match self.mishap(20) {
            true => self.a_while(),
            false => self.latency() * 4,
        }
    }

    fn assign(&mut self, at: usize, delay: Duration, duty: Duty) {
        let event = MasterEvent::During(self.reign(at).term, duty);
        self.tell(Node::Master(at), delay, Input::Master(event));
    }

    fn reign(&mut self, at: usize) -> &mut Reign {
        self.masters[at].reign.as_mut().expect("a core")
    }
}
