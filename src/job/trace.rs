//! Runs a state machine, and can write down what it was told and what it decided.
//!
//! A trace is JSON lines: the machine's settings, then a line for each input and for each timer
//! that fired. It is meant to be attached to a bug report, so any text is hidden unless it is known
//! to be ddpl's own.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};

use super::Machine;

pub const FORMAT: u32 = 2;
/// Hidden text becomes this and a number, which is the same for the same text.
pub const HIDDEN: &str = "hidden-";

/// Text under these keys is the name of an enum's variant, a host or the job, or a message
/// in which only those occur. A variant that is left out here cannot be replayed.
const OWN_TEXT_KEYS: [&str; 32] = [
    "kind",
    "NodeFault",
    "input",
    "actions",
    "Order",
    "Report",
    "Tell",
    "Broadcast",
    "Workers",
    "Worker",
    "Exited",
    "action",
    "node_fault",
    "obstacle",
    "ending",
    "preempt_mode",
    "Snapshot",
    "Say",
    "type",
    "event",
    "outcome",
    "phase",
    "state",
    "status",
    "nproc",
    "requeue",
    "gpu_access",
    "id",
    "nodes",
    "lost_nodes",
    "place",
    "leader_address",
];

pub struct Traced<M: Machine> {
    machine: M,
    recorder: Option<Recorder>,
    /// These have been decided, and not yet carried out.
    pub actions: VecDeque<M::Action>,
}

struct Recorder {
    start: Instant,
    /// It is never written down, so a guess at a hidden text cannot be checked.
    secret: RandomState,
    lines: Vec<u8>,
}

impl<M: Machine> Traced<M> {
    pub fn new(now: Instant, settings: M::Settings, is_traced: bool) -> Self {
        let recorder = is_traced.then(|| {
            let mut recorder =
                Recorder { start: now, secret: RandomState::new(), lines: Vec::new() };
            let (settings, version) =
                (recorder.hide("settings", &settings), env!("CARGO_PKG_VERSION"));
            recorder.write(&json!({ "format": FORMAT, "ddpl": version, "settings": settings }));
            recorder
        });
        Self { machine: M::new(now, settings), recorder, actions: VecDeque::new() }
    }

    pub fn handle(&mut self, now: Instant, input: M::Input) {
        self.step(now, Some(input));
    }

    /// Does nothing before the machine's deadline, so a trace has every call that counts.
    pub fn run_timers(&mut self, now: Instant) {
        if self.machine.deadline().is_some_and(|at| now >= at) {
            self.step(now, None);
        }
    }

    fn step(&mut self, now: Instant, input: Option<M::Input>) {
        let mut line = Value::Null;
        if let Some(recorder) = &self.recorder {
            let nanoseconds = (now - recorder.start).as_nanos() as u64;
            line = json!({ "ns": nanoseconds, "input": recorder.hide("input", &input) });
        }
        if let Some(input) = input {
            self.machine.handle(now, input);
        }
        let actions = self.machine.advance(now);
        if let Some(recorder) = &mut self.recorder {
            line["actions"] = recorder.hide("actions", &actions);
            recorder.write(&line);
        }
        self.actions.extend(actions);
        // A user's job is better off going on.
        if cfg!(any(test, debug_assertions)) {
            self.machine.assert_invariants();
        }
    }

    /// The lines since the last call.
    pub fn take_trace(&mut self) -> Vec<u8> {
        self.recorder
            .as_mut()
            .map(|recorder| std::mem::take(&mut recorder.lines))
            .unwrap_or_default()
    }
}

impl<M: Machine> Deref for Traced<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.machine
    }
}

impl Recorder {
    fn write(&mut self, line: &Value) {
        self.lines.extend(format!("{line}\n").bytes());
    }

    fn hide(&self, key: &str, value: &impl Serialize) -> Value {
        let mut value = json!(value);
        self.hide_text(OWN_TEXT_KEYS.contains(&key), &mut value);
        value
    }

    fn hide_text(&self, is_own: bool, value: &mut Value) {
        match value {
            Value::String(text) if !is_own => {
                *text = format!("{HIDDEN}{:08x}", self.secret.hash_one(&text) as u32)
            }
            // A list of texts inside a variant, such as a stack, is no variant's name.
            Value::Array(items) => {
                for item in items {
                    self.hide_text(is_own && !item.is_array(), item);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    match key.as_str() {
                        // Logged values go whole: their names are the user's too.
                        "values" => *field = json!({}),
                        _ => self.hide_text(OWN_TEXT_KEYS.contains(&key.as_str()), field),
                    }
                }
            }
            _ => {}
        }
    }
}
