//! The doctor's verdicts, as a table or as JSON.

use serde::{Deserialize, Serialize};

use crate::text::{inert, table};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    pub verdict: Verdict,
    pub found: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(check: &str, found: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: Verdict::Ok, found: found.into(), remedy: None }
    }

    pub fn warning(check: &str, found: impl Into<String>, remedy: &str) -> Self {
        Self { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..Self::ok(check, found) }
    }

    pub fn failed(check: &str, found: impl Into<String>, remedy: &str) -> Self {
        Self { verdict: Verdict::Failed, ..Self::warning(check, found, remedy) }
    }
}

pub fn render(checks: &[Check], as_json: bool) -> String {
    if as_json {
        let is_ok = checks.iter().all(|check| check.verdict != Verdict::Failed);
        return format!("{}\n", serde_json::json!({"ok": is_ok, "checks": checks}));
    }
    let rows = checks.iter().flat_map(|Check { check, verdict, found, remedy }| {
        let verdict = if *verdict == Verdict::Failed {
            "FAILED".into()
        } else {
            format!("{verdict:?}").to_lowercase()
        };
        let lines =
            found.lines().map(String::from).chain(remedy.iter().map(|it| format!("help: {it}")));
        let mut first = [check.clone(), verdict];
        lines.map(move |line| {
            let [check, verdict] = std::mem::take(&mut first);
            [check, verdict, line]
        })
    });
    inert(&table(rows.collect()))
}
