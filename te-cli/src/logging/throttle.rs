use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Metadata, callsite::Identifier};

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 100;

/// Limits the rate of each place that logs, so that a flood from one hides nothing from another.
#[derive(Debug, Default)]
pub(super) struct Throttle(Mutex<HashMap<Identifier, CallSite>>);

#[derive(Debug)]
struct CallSite {
    metadata: &'static Metadata<'static>,
    window_start: Instant,
    admitted: u32,
    suppressed: u64,
}

/// The lines of one place that were not logged.
#[derive(Debug)]
pub(super) struct Suppressed {
    pub(super) site: String,
    pub(super) lines: u64,
}

impl Throttle {
    /// Whether a line from this place may be logged.
    pub(super) fn admits(&self, metadata: &'static Metadata<'static>, now: Instant) -> bool {
        let mut sites = self.0.lock();
        let site = sites.entry(metadata.callsite()).or_insert(CallSite {
            metadata,
            window_start: now,
            admitted: 0,
            suppressed: 0,
        });
        if now.duration_since(site.window_start) >= WINDOW {
            (site.window_start, site.admitted) = (now, 0);
        }
        let has_room = site.admitted < LINES_PER_WINDOW;
        match has_room {
            true => site.admitted += 1,
            false => site.suppressed += 1,
        }
        has_room
    }

    /// What was suppressed since the last call.
    pub(super) fn take_suppressed(&self) -> Vec<Suppressed> {
        let mut sites = self.0.lock();
        let flooding = sites.values_mut().filter(|site| site.suppressed > 0);
        let take = |site: &mut CallSite| {
            let (module, line) = (site.metadata.target(), site.metadata.line());
            Suppressed {
                site: format!("{module}:{}", line.unwrap_or_default()),
                lines: mem::take(&mut site.suppressed),
            }
        };
        flooding.map(take).collect()
    }
}

impl Suppressed {
    pub(super) const MESSAGE: &str = "suppressed lines that came too fast";
}

#[cfg(test)]
mod tests {
    use tracing::info_span;

    use super::*;

    #[test]
    fn a_flood_is_counted_spares_other_places_and_ends_with_its_window() {
        let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
        let [loud, quiet] = [info_span!("loud"), info_span!("quiet")].map(|span| span.metadata());
        let (throttle, start) = (Throttle::default(), Instant::now());
        let admitted = |site: Option<_>, after| {
            let tries = (0..130).filter(|_| throttle.admits(site.unwrap(), start + after));
            tries.count()
        };
        let suppressed = || throttle.take_suppressed().into_iter().map(|it| it.lines);

        assert_eq!(admitted(loud, Duration::ZERO), 100);
        assert_eq!(admitted(loud, WINDOW / 2), 0);
        assert!(suppressed().eq([160]));
        assert_eq!(suppressed().count(), 0);
        assert_eq!(admitted(quiet, WINDOW / 2), 100);
        assert_eq!(admitted(loud, WINDOW), 100);
    }
}
