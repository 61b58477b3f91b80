//! The doctor's verdicts, as a table or as JSON.

use ddpl_shared::text::inert;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckResult {
    Ok,
    Warning,
    Failed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    pub verdict: CheckResult,
    pub found: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(check: &str, found: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: CheckResult::Ok, found: found.into(), remedy: None }
    }

    pub fn warning(check: &str, found: impl Into<String>, remedy: &str) -> Self {
        Self {
            verdict: CheckResult::Warning,
            remedy: Some(remedy.into()),
            ..Self::ok(check, found)
        }
    }

    pub fn failed(check: &str, found: impl Into<String>, remedy: &str) -> Self {
        Self { verdict: CheckResult::Failed, ..Self::warning(check, found, remedy) }
    }
}

pub fn json(checks: &[Check]) -> String {
    let is_ok = checks.iter().all(|check| check.verdict != CheckResult::Failed);
    format!("{}\n", serde_json::json!({"ok": is_ok, "checks": checks}))
}

/// The columns have fixed widths, so that the table can be printed in parts.
pub fn rows(checks: &[Check]) -> String {
    let rows = checks.iter().flat_map(|Check { check, verdict, found, remedy }| {
        let verdict = if *verdict == CheckResult::Failed {
            "FAILED".into()
        } else {
            format!("{verdict:?}").to_lowercase()
        };
        let lines = found
            .lines()
            .map(String::from)
            .chain(remedy.iter().map(|remedy| format!("help: {remedy}")));
        let mut first = [check.clone(), verdict];
        lines.map(move |line| {
            let [check, verdict] = std::mem::take(&mut first);
            format!("{check:13}  {verdict:7}  {line}\n")
        })
    });
    inert(&String::from_iter(rows))
}
