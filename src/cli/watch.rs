//! Looking at a job once, or again and again.

use std::io::IsTerminal;
use std::time::{Duration, Instant};
use std::{env, thread};

use ddpl_shared::error::Result;

use crate::status::RunState;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub fn is_terminal() -> bool {
    std::io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

pub fn json_line(value: &impl serde::Serialize) -> String {
    format!("{}\n", serde_json::json!(value))
}

pub fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while condition() && start.elapsed() < timeout {
        thread::sleep(CHECK_INTERVAL);
    }
}

/// `look` gives the text, and the states of the jobs in it. It goes on until all are over.
/// It returns the code that `look` gave last.
pub fn show(
    watches: bool,
    is_json: bool,
    look: impl Fn() -> Result<(String, Vec<RunState>, u8)>,
) -> Result<u8> {
    let mut shown = String::new();
    loop {
        let (mut text, states, code) = look()?;
        if watches && !is_json {
            text = if is_terminal() { format!("{CLEAR_SCREEN}{text}") } else { text + "\n" };
        }
        if text != shown {
            super::print(&text)?;
            shown = text;
        }
        if !watches || states.iter().all(|state| state.is_over()) {
            return Ok(code);
        }
        // Anything but one running job costs Slurm's controller a question each time.
        let is_cheap = states == [RunState::Running] && is_terminal();
        thread::sleep(Duration::from_secs(if is_cheap { 2 } else { 10 }));
    }
}
