//! The status page's charts of a report.

use bytesize::ByteSize;
use maud::{Markup, html};

use super::plot::{Line, Plot, Point};
use crate::{Blocks, Estimate, Miss, Report, Traffic, admin::hits};

/// The time axis takes the first of these that holds the history, so a young master's is legible.
const SPANS_IN_MINUTES: [u64; 4] = [2, 10, 30, 60];
const NO_BLOCKS: &str = "No request has needed a block yet.";

pub(super) fn all(report: &Report) -> Markup {
    let timeline = Timeline::new(&report.history);
    let legend = html! { span.get { "get" } " " span.put { "put" } };
    html! {
        div.charts {
            (figure("hit-rate", html! { "Hit rate" }, timeline.hit_rate(), "No request has needed a block in the last hour."))
            (figure("throughput", html! { "Throughput " (legend) }, timeline.throughput(), "Nothing was got or put in the last hour."))
            (figure("misses", html! { "Served, and why not" }, outcomes(report.total.blocks), NO_BLOCKS))
            (figure("curve", html! { "What more memory would buy" }, curve(&report.capacity_curve), "The master has not seen enough requests for an estimate."))
        }
    }
}

fn figure(id: &str, caption: Markup, chart: Option<Markup>, if_none: &str) -> Markup {
    html! {
        figure id=(id) {
            figcaption { (caption) }
            (chart.unwrap_or_else(|| html! { p.empty { (if_none) } }))
        }
    }
}

/// The stretches of the history, each at the place of its middle.
struct Timeline<'a> {
    minutes: u64,
    stretches: Vec<(f64, &'a Traffic)>,
}

impl<'a> Timeline<'a> {
    fn new(history: &'a [Traffic]) -> Self {
        let seconds = |it: &Traffic| it.duration().as_secs_f64();
        // The rates of a stretch that has only just begun are noise, and would set the scale.
        let history = match history {
            [earlier @ .., last] if !earlier.is_empty() && seconds(last) < 1.0 => earlier,
            _ => history,
        };
        let mut age: f64 = history.iter().map(seconds).sum();
        let [shorter @ .., longest] = SPANS_IN_MINUTES;
        let minutes = shorter.into_iter().find(|&it| age <= 60.0 * it as f64);
        let minutes = minutes.unwrap_or(longest);
        let place = |stretch| {
            age -= seconds(stretch);
            let x = 1.0 - (age + seconds(stretch) / 2.0) / (60.0 * minutes as f64);
            (x, stretch)
        };
        let stretches = history.iter().map(place).filter(|&(x, _)| x >= 0.0);
        Self {
            minutes,
            stretches: stretches.collect(),
        }
    }

    fn hit_rate(&self) -> Option<Markup> {
        let line = self.line("served", |it| it.blocks.hit_rate());
        let latest = hits::percent(line.points.iter().flatten().last()?.y);
        let description = format!("The hit rate over time, lately {latest}");
        Some(self.draw(description, percentages(), vec![line]))
    }

    fn throughput(&self) -> Option<Markup> {
        let rates = (self.stretches.iter())
            .flat_map(|(_, it)| [it.get_bytes_per_second(), it.put_bytes_per_second()]);
        let peak = rates.filter(|&rate| rate > 0.0).reduce(f64::max)?;
        // A power of two and its half are round in binary units.
        let top = peak.max(2.0).log2().ceil().exp2();
        let rate = |bytes: f64| format!("{}/s", ByteSize(bytes as u64)).replace(".0 ", " ");
        let lines = vec![
            self.line("put", |it| Some(it.put_bytes_per_second() / top)),
            self.line("get", |it| Some(it.get_bytes_per_second() / top)),
        ];
        let description = format!("Gets and puts over time, at most {}", rate(peak));
        Some(self.draw(description, ticks(|y| rate(y * top)), lines))
    }

    fn line(&self, class: &'static str, height: impl Fn(&Traffic) -> Option<f64>) -> Line {
        let point = |&(x, stretch)| height(stretch).map(|y| Point { x, y, label: None });
        Line {
            class,
            points: self.stretches.iter().map(point).collect(),
        }
    }

    fn draw(&self, description: String, y_ticks: Vec<(f64, String)>, lines: Vec<Line>) -> Markup {
        let x_ticks = ticks(|x| match (1.0 - x) * self.minutes as f64 {
            0.0 => "now".to_owned(),
            minutes => format!("\u{2212}{minutes} min"),
        });
        Plot {
            description,
            x_ticks,
            y_ticks,
            lines,
        }
        .draw()
    }
}

/// A bar for the blocks that were served, and one for each cause of a miss.
fn outcomes(blocks: Blocks) -> Option<Markup> {
    let served = ("served", "served", blocks.hit_rate()?);
    let missed = Miss::ALL.map(|it| ("missed", hits::cause(it), hits::share_missed(blocks, it)));
    Some(html! {
        div.bars {
            @for (class, name, share) in [served].into_iter().chain(missed) {
                span { (name) }
                svg class=(class) aria-hidden="true" {
                    rect.track width="100%" height="100%" rx="2" {}
                    rect width=(hits::percent(share)) height="100%" rx="2" {}
                }
                span.share { (hits::percent(share)) }
            }
        }
    })
}

/// Each size is twice the one before, so even steps make a logarithmic axis.
fn curve(estimates: &[Estimate]) -> Option<Markup> {
    if estimates.is_empty() {
        return None;
    }
    let places = (0..).map(|at| (f64::from(at) + 0.5) / estimates.len() as f64);
    let tick = |(estimate, x): (&Estimate, f64)| match estimate.percent_of_capacity {
        100 => (x, "now".to_owned()),
        _ => (x, hits::multiple(estimate)),
    };
    let point = |(estimate, x): (&Estimate, f64)| {
        let y = estimate.hit_rate();
        let label = Some(hits::percent(y));
        Some(Point { x, y, label })
    };
    let plot = Plot {
        description: format!("The estimated hit rate: {}", hits::curve(estimates)),
        x_ticks: estimates.iter().zip(places.clone()).map(tick).collect(),
        y_ticks: percentages(),
        lines: vec![Line {
            class: "served",
            points: estimates.iter().zip(places).map(point).collect(),
        }],
    };
    Some(plot.draw())
}

fn percentages() -> Vec<(f64, String)> {
    ticks(|y| format!("{}%", 100.0 * y))
}

fn ticks(label: impl Fn(f64) -> String) -> Vec<(f64, String)> {
    [0.0, 0.5, 1.0].map(|at| (at, label(at))).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Half a minute in which `served` of four blocks were, or none was needed.
    fn stretch(served: Option<u64>) -> Traffic {
        let mut stretch = Traffic::default();
        stretch.micros = 30_000_000;
        if let Some(served) = served {
            stretch.blocks.served = served;
            stretch.blocks.add_missed(Miss::Evicted, 4 - served);
            stretch.get_bytes = served * (30 << 20);
        }
        stretch
    }

    #[test]
    fn an_idle_stretch_is_a_gap_in_the_hit_rate_and_a_zero_in_the_throughput() {
        let mut history = [Some(1), Some(2), None, Some(3), Some(4)].map(stretch);
        history[4].micros = 1000;
        let timeline = Timeline::new(&history);
        let chart = timeline.hit_rate().unwrap().into_string();
        for part in [r#""12.50,75.00 37.50,50.00""#, r#"cx="87.50%" cy="25.00%""#] {
            assert!(chart.contains(part), "{chart}");
        }
        let chart = timeline.throughput().unwrap().into_string();
        for part in [">4 MiB/s<", "37.50,50.00 62.50,100.00 87.50,25.00"] {
            assert!(chart.contains(part), "{chart}");
        }
    }

    #[test]
    fn the_time_axis_grows_to_an_hour_and_no_further() {
        for (stretches, minutes, shown) in [(1, 2, 1), (5, 10, 5), (61, 60, 61), (121, 60, 120)] {
            let history = vec![stretch(None); stretches];
            let timeline = Timeline::new(&history);
            assert_eq!(
                (timeline.minutes, timeline.stretches.len()),
                (minutes, shown)
            );
        }
    }

    #[test]
    fn a_store_that_served_nothing_gets_words_in_place_of_charts() {
        let mut report = Report::default();
        report.history = vec![stretch(None), Traffic::default()];
        let page = all(&report).into_string();
        assert_eq!(page.matches("class=\"empty\"").count(), 4, "{page}");
        assert!(!page.contains("<svg"), "{page}");
    }
}
