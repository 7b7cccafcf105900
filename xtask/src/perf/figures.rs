//! What is measured, in forms that can be printed, drawn and saved.

use std::time::SystemTime;
use std::{fmt, fs, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub(super) const KIB: u64 = 1 << 10;
pub(super) const MIB: u64 = 1 << 20;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) date: String,
    pub(super) hardware: String,
    pub(super) sections: Vec<Section>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Section {
    pub(super) title: String,
    pub(super) method: String,
    pub(super) tables: Vec<Table>,
    pub(super) comparisons: Vec<Comparison>,
    pub(super) plots: Vec<Plot>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Table {
    pub(super) headings: Vec<String>,
    pub(super) rows: Vec<Vec<String>>,
}

/// The same work, done in turns by kvferry and by something else. More is better.
#[derive(Serialize, Deserialize)]
pub(super) struct Comparison {
    work: String,
    unit: String,
    ours: Figure,
    against: String,
    theirs: Figure,
    ratio: f64,
    /// The least ratio that the project aims for.
    goal: Option<f64>,
}

/// One result for each round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Figure {
    rounds: Vec<f64>,
    cpu_seconds_per_gb: Vec<f64>,
}

/// The horizontal axis has the `ticks` at equal distances, and each line a value for each.
#[derive(Serialize, Deserialize)]
pub(super) struct Plot {
    pub(super) title: String,
    pub(super) x_label: String,
    pub(super) y_label: String,
    pub(super) is_logarithmic: bool,
    pub(super) ticks: Vec<String>,
    pub(super) lines: Vec<(String, Vec<f64>)>,
}

impl Report {
    pub(super) fn of_this_machine() -> Result<Self> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpus
            .lines()
            .find_map(|it| it.strip_prefix("model name\t: "));
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
        Ok(Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            hardware: format!(
                "{} cores of {}, Linux {}",
                thread::available_parallelism()?,
                model.unwrap_or(std::env::consts::ARCH),
                kernel.trim_end()
            ),
            sections: Vec::new(),
        })
    }
}

impl Section {
    pub(super) fn new(title: impl Into<String>, method: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            method: method.into(),
            ..Self::default()
        }
    }

    /// Its tables, and then one of its comparisons.
    pub(super) fn all_tables(&self) -> impl Iterator<Item = Table> {
        let rows = self.comparisons.iter().map(Comparison::cells);
        let mut comparisons = Table::new(Comparison::HEADINGS, rows);
        comparisons.drop_empty_columns();
        let tables = self.tables.iter().cloned().chain([comparisons]);
        tables.filter(|table| !table.rows.is_empty())
    }
}

impl Table {
    pub(super) fn new<const COLUMNS: usize>(
        headings: [&str; COLUMNS],
        rows: impl IntoIterator<Item = [String; COLUMNS]>,
    ) -> Self {
        Self {
            headings: headings.map(Into::into).into(),
            rows: rows.into_iter().map(Into::into).collect(),
        }
    }

    fn drop_empty_columns(&mut self) {
        for column in (0..self.headings.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.headings.remove(column);
                self.rows
                    .iter_mut()
                    .for_each(|row| drop(row.remove(column)));
            }
        }
    }
}

impl Comparison {
    const HEADINGS: [&str; 11] = [
        "work",
        "unit",
        "kvferry",
        "spread",
        "CPU s/GB",
        "against",
        "its figure",
        "spread",
        "CPU s/GB",
        "ratio",
        "goal",
    ];

    pub(super) fn new(
        (work, unit): (&str, &str),
        ours: &Figure,
        (against, theirs): (&str, &Figure),
        goal: Option<f64>,
    ) -> Self {
        Self {
            work: work.into(),
            unit: unit.into(),
            ratio: ours.median() / theirs.median(),
            ours: ours.clone(),
            against: against.into(),
            theirs: theirs.clone(),
            goal,
        }
    }

    fn cells(&self) -> [String; 11] {
        let [ours, our_spread, our_cpu] = self.ours.cells();
        let [theirs, their_spread, their_cpu] = self.theirs.cells();
        [
            self.work.clone(),
            self.unit.clone(),
            ours,
            our_spread,
            our_cpu,
            self.against.clone(),
            theirs,
            their_spread,
            their_cpu,
            format!("{}x", digits(self.ratio)),
            self.goal.map_or(String::new(), |goal| {
                verdict(self.ratio >= goal, format!("{goal}x"))
            }),
        ]
    }
}

impl Figure {
    pub(super) fn add(&mut self, value: f64) {
        self.rounds.push(value);
    }

    pub(super) fn add_throughput(&mut self, gb_per_second: f64, busy_cores: f64) {
        self.add(gb_per_second);
        self.cpu_seconds_per_gb.push(busy_cores / gb_per_second);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub(super) fn median(&self) -> f64 {
        median(&self.rounds)
    }

    /// The median, the range as a share of it, and the CPU time.
    fn cells(&self) -> [String; 3] {
        let extreme = |pick| self.rounds.iter().copied().fold(f64::NAN, pick);
        let range = extreme(f64::max as fn(f64, f64) -> f64) - extreme(f64::min);
        let spread =
            (self.rounds.len() > 1).then(|| format!("{:.0}%", 100.0 * range / self.median()));
        let cpu =
            (!self.cpu_seconds_per_gb.is_empty()).then(|| digits(median(&self.cpu_seconds_per_gb)));
        [
            digits(self.median()),
            spread.unwrap_or_default(),
            cpu.unwrap_or_default(),
        ]
    }
}

impl FromIterator<f64> for Figure {
    fn from_iter<I: IntoIterator<Item = f64>>(rounds: I) -> Self {
        Self {
            rounds: rounds.into_iter().collect(),
            ..Self::default()
        }
    }
}

impl Plot {
    pub(super) fn new(
        title: &str,
        x_label: &str,
        y_label: &str,
        ticks: impl Into<Vec<String>>,
    ) -> Self {
        Self {
            title: title.into(),
            x_label: x_label.into(),
            y_label: y_label.into(),
            is_logarithmic: false,
            ticks: ticks.into(),
            lines: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, name: impl Into<String>, values: impl Iterator<Item = f64>) {
        self.lines.push((name.into(), values.collect()));
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.title, self.method)?;
        self.all_tables()
            .try_for_each(|table| write!(f, "\n{table}"))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = || [&self.headings].into_iter().chain(&self.rows);
        let width = |column: usize| lines().map(|line| line[column].len()).max().unwrap_or(0);
        for line in lines() {
            writeln!(f)?;
            for (column, cell) in line.iter().enumerate() {
                write!(f, "  {cell:>0$}", width(column))?;
            }
        }
        Ok(())
    }
}

/// Zero if there are no values.
pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => 0.0,
        len => sorted[(len - 1) / 2].midpoint(sorted[len / 2]),
    }
}

/// With three significant digits, or all of its whole ones.
pub(super) fn digits(value: f64) -> String {
    let decimals = if value > 0.0 {
        2.0 - value.log10().floor()
    } else {
        0.0
    };
    format!("{value:.0$}", decimals.clamp(0.0, 6.0) as usize)
}

pub(super) fn verdict(is_met: bool, goal: impl fmt::Display) -> String {
    format!("{goal}: {}", if is_met { "met" } else { "MISSED" })
}

pub(super) fn size(bytes: u64) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes as f64 / MIB as f64),
        _ => format!("{} KiB", bytes / KIB),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_shows_medians_spreads_and_whether_its_goal_is_met() {
        let (ours, theirs) = (Figure::from_iter([4.0, 9.0, 5.0]), Figure::from_iter([2.0]));
        let mut section = Section::new("Title", "Method");
        for goal in [2.5, 2.6] {
            let row = Comparison::new(("get", "GB/s"), &ours, ("other", &theirs), Some(goal));
            section.comparisons.push(row);
        }
        let table = section.all_tables().next().unwrap();
        assert_eq!(
            table.rows[0].join(" "),
            "get GB/s 5.00 100% other 2.00 2.50x 2.5x: met"
        );
        assert_eq!(table.rows[1][7], "2.6x: MISSED");
    }
}
