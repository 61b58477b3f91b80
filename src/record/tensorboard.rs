//! TensorBoard's event files: protocol buffers, each framed by its length and two checksums.

use std::time::SystemTime;

use prost::Message;
use serde_json::{Map, Value};

use super::runs::unix;

const SESSION_START: i32 = 1;
const MAX_EARLY_REPORTS: usize = 1000;

#[derive(Message)]
struct TensorboardEvent {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(int64, tag = 2)]
    step: i64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    /// It is optional, because a zero must be written too.
    #[prost(float, optional, tag = 2)]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

fn record(step: u64, event: TensorboardEvent) -> Vec<u8> {
    let (wall_time, step) = (unix(SystemTime::now()), step.try_into().unwrap_or(i64::MAX));
    let bytes = TensorboardEvent { wall_time, step, ..event }.encode_to_vec();
    let masked =
        |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (bytes.len() as u64).to_le_bytes();
    [&length[..], &masked(&length), &bytes, &masked(&bytes)].concat()
}

/// One run's file. Each method returns the bytes to append to it.
pub struct TensorboardWriter {
    /// TensorBoard reads the files in the order of their names.
    pub file_name: String,
    has_header: bool,
    /// What this run has logged before it showed where it starts, unless that was too much.
    early: Option<Vec<(u64, Vec<u8>)>>,
}

impl TensorboardWriter {
    pub fn new(run: u32) -> Self {
        let file_name = format!("events.out.tfevents.{:.0}.run-{run:06}", unix(SystemTime::now()));
        Self { file_name, has_header: false, early: Some(Vec::new()) }
    }

    /// Prepares another rewind.
    pub fn restart(&mut self) {
        self.early = Some(Vec::new());
    }

    fn header(&mut self) -> Vec<u8> {
        if std::mem::replace(&mut self.has_header, true) {
            return Vec::new();
        }
        let file_version = Some("brain.Event:2".into());
        record(0, TensorboardEvent { file_version, ..TensorboardEvent::default() })
    }

    /// Makes TensorBoard forget what earlier runs logged from `first_step` on. It forgets this
    /// run's values too, so those are written again.
    pub fn rewind(&mut self, first_step: u64, has_earlier_runs: bool) -> Vec<u8> {
        let Some(early) = self.early.take().filter(|_| has_earlier_runs) else { return Vec::new() };
        let session_log = Some(SessionLog { status: SESSION_START });
        let start =
            record(first_step, TensorboardEvent { session_log, ..TensorboardEvent::default() });
        let again = early.into_iter().filter(|&(step, _)| step >= first_step);
        [self.header(), start, again.flat_map(|(_, bytes)| bytes).collect()].concat()
    }

    /// Encodes the numbers among `values`. Null stands for one that is not finite.
    pub fn scalars(&mut self, step: u64, values: &Map<String, Value>) -> Vec<u8> {
        let values = values.iter().filter_map(|(tag, value)| {
            let number = if value.is_null() { f64::NAN } else { value.as_f64()? };
            Some(Scalar { tag: tag.clone(), simple_value: Some(number as f32) })
        });
        let summary = Some(Summary { values: values.collect() });
        let bytes = record(step, TensorboardEvent { summary, ..TensorboardEvent::default() });
        self.early.take_if(|early| early.len() == MAX_EARLY_REPORTS);
        if let Some(early) = &mut self.early {
            early.push((step, bytes.clone()));
        }
        [self.header(), bytes].concat()
    }
}
