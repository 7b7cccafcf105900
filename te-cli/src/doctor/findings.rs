//! What deserves an operator's attention, and what to do about it.

use std::fmt;

use serde::Serialize;
use te_net::text::escaped;

/// The gravest first.
#[derive(Debug, Default, Serialize)]
pub(super) struct Findings(Vec<Finding>);

#[derive(Debug, Serialize)]
struct Finding {
    severity: Severity,
    what: String,
    advice: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Problem,
    Warning,
    Note,
}

impl Findings {
    /// Something that was asked for does not work.
    pub(super) fn problem(&mut self, what: impl fmt::Display, advice: &str) {
        self.add(Severity::Problem, what, advice);
    }

    /// It works, but more slowly than it could, or only up to a point.
    pub(super) fn warning(&mut self, what: impl fmt::Display, advice: &str) {
        self.add(Severity::Warning, what, advice);
    }

    /// It may well be meant so.
    pub(super) fn note(&mut self, what: impl fmt::Display, advice: &str) {
        self.add(Severity::Note, what, advice);
    }

    pub(super) fn has_problem(&self) -> bool {
        self.0.iter().any(|it| it.severity == Severity::Problem)
    }

    fn add(&mut self, severity: Severity, what: impl fmt::Display, advice: &str) {
        self.0.push(Finding {
            severity,
            what: what.to_string(),
            advice: advice.to_owned(),
        });
        self.0.sort_by_key(|finding| finding.severity);
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return writeln!(f, "No findings");
        }
        writeln!(f, "Findings")?;
        for finding in &self.0 {
            let severity = match finding.severity {
                Severity::Problem => "problem",
                Severity::Warning => "warning",
                Severity::Note => "note",
            };
            writeln!(f, "  {severity:<7}  {}", escaped(&finding.what))?;
            writeln!(f, "{:11}{}", "", finding.advice)?;
        }
        Ok(())
    }
}
