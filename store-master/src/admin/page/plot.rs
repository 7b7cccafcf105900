//! Line charts in inline SVG.
//!
//! Places are percentages of the chart's box, so that it takes any width and its text keeps its size.

use maud::{Markup, html};

/// Axes run from 0 to 1, rightwards and upwards.
pub(super) struct Plot {
    /// What a screen reader says in its place.
    pub(super) description: String,
    pub(super) x_ticks: Vec<(f64, String)>,
    pub(super) y_ticks: Vec<(f64, String)>,
    pub(super) lines: Vec<Line>,
}

pub(super) struct Line {
    /// Gives it its colour.
    pub(super) class: &'static str,
    /// `None` is a gap.
    pub(super) points: Vec<Option<Point>>,
}

pub(super) struct Point {
    pub(super) x: f64,
    pub(super) y: f64,
    /// Shown beside it.
    pub(super) label: Option<String>,
}

impl Plot {
    pub(super) fn draw(&self) -> Markup {
        html! {
            svg.plot role="img" aria-label=(self.description) {
                @for (y, label) in &self.y_ticks {
                    line.grid x1="0" x2="100%" y1=(down(*y)) y2=(down(*y)) {}
                    text x="-8" y=(down(*y)) dy="4" text-anchor="end" { (label) }
                }
                @for (x, label) in &self.x_ticks {
                    text x=(across(*x)) y="100%" dy="20" text-anchor=(anchor(*x)) { (label) }
                }
                @for line in &self.lines { (line.draw()) }
            }
        }
    }
}

impl Line {
    fn draw(&self) -> Markup {
        let runs = self.points.split(Option::is_none);
        html! {
            g class=(self.class) {
                @for run in runs.map(|run| Vec::from_iter(run.iter().flatten())) {
                    @if run.len() > 1 {
                        svg viewBox="0 0 100 100" preserveAspectRatio="none" {
                            polyline points=(coordinates(&run)) {}
                        }
                    }
                    // A point with no neighbour would not show otherwise.
                    @for point in run.iter().filter(|it| run.len() == 1 || it.label.is_some()) {
                        (point.draw())
                    }
                }
            }
        }
    }
}

impl Point {
    fn draw(&self) -> Markup {
        let (x, y) = (across(self.x), down(self.y));
        html! {
            circle cx=(x) cy=(y) r="3.5" {}
            @if let Some(label) = &self.label {
                text.value x=(x) y=(y) dy="-9" text-anchor=(anchor(self.x)) { (label) }
            }
        }
    }
}

fn coordinates(run: &[&Point]) -> String {
    let pair = |point: &&Point| format!("{:.2},{:.2}", 100.0 * point.x, 100.0 * (1.0 - point.y));
    Vec::from_iter(run.iter().map(pair)).join(" ")
}

fn across(x: f64) -> String {
    format!("{:.2}%", 100.0 * x)
}

fn down(y: f64) -> String {
    across(1.0 - y)
}

/// Keeps text at an edge inside the chart.
fn anchor(x: f64) -> &'static str {
    match x {
        ..=0.0 => "start",
        1.0.. => "end",
        _ => "middle",
    }
}
