//! metrics.jsonl: one object for each report, and no step twice after a resume.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Map, Value};

use super::files;

pub fn line(step: u64, values: &Map<String, Value>) -> Vec<u8> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let mut object =
        Map::from_iter([("step".to_owned(), step.into()), ("time".to_owned(), time.into())]);
    object.extend(values.clone());
    object.insert("step".into(), step.into());
    format!("{}\n", Value::Object(object)).into_bytes()
}

/// Drops the reports from `first_step` on: they are from work that was lost and is done again.
pub fn rewind(path: &Path, first_step: u64) -> io::Result<()> {
    let Some(all) = files::read_if_present(path)? else { return Ok(()) };
    let is_kept = |line: &&[u8]| {
        serde_json::from_slice::<Value>(line)
            .is_ok_and(|report| report["step"].as_u64() < Some(first_step))
    };
    let kept =
        all.split_inclusive(|&byte| byte == b'\n').filter(is_kept).collect::<Vec<_>>().concat();
    if kept.len() < all.len() { files::publish(path, &kept) } else { Ok(()) }
}
