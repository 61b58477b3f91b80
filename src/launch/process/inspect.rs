//! A keeper's look at its worker, when the job seems hung.

use std::collections::HashMap;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ddpl_shared::system::procfs::{self, Stat};

use super::sys;
use crate::job::protocol::ProcessState;
use crate::launch::output::excerpt;

/// A real-time signal, on which the Python hook has `faulthandler` write the stack.
const STACK_SIGNAL: i32 = 61;
const DUMP_TIME: Duration = Duration::from_millis(500);
const MAX_FRAMES: usize = 30;
const MAX_DUMP_BYTES: u64 = 64 << 10;

/// Its first line is the pid of the Python that writes to it.
fn stack_file(socket: &Path) -> PathBuf {
    socket.with_extension("stack")
}

fn state(process: &Stat) -> ProcessState {
    match process.state {
        'T' | 't' => ProcessState::Stopped,
        'D' => ProcessState::InKernel,
        _ => ProcessState::Ordinary,
    }
}

pub fn inspect(socket: &Path) -> (ProcessState, Vec<String>) {
    let me = std::process::id() as i32;
    let states = || procfs::descendants(me).into_iter().map(|stat| (stat.pid, state(&stat)));
    let before: HashMap<_, _> = states().collect();
    let dump = ask_for_stack(socket, |pid| before.contains_key(&pid));
    thread::sleep(DUMP_TIME);
    // Any read of a disk is a short sleep in the kernel.
    let lasting = states().filter(|(pid, state)| before.get(pid) == Some(state));
    let state = lasting.map(|(_, state)| state).max().unwrap_or(ProcessState::Ordinary);
    let stack = dump.map(frames).unwrap_or_default();
    // Debuggers derive from pdb. Only a terminal could ever answer one.
    let is_prompt =
        |frame: &String| frame.contains("/pdb.py\"") && frame.ends_with(" in interaction");
    let is_debugged = std::io::stdin().is_terminal() && stack.iter().any(is_prompt);
    (if is_debugged { ProcessState::InDebugger } else { state }, stack)
}

/// Returns the file, read to its end so far.
fn ask_for_stack(socket: &Path, is_ours: impl Fn(i32) -> bool) -> Option<File> {
    let mut file = File::open(stack_file(socket)).ok()?;
    let pid = std::io::read_to_string(&mut file).ok()?.lines().next()?.parse().ok()?;
    // Without its handler the signal would kill it.
    (is_ours(pid) && procfs::caught_signals(pid).contains(STACK_SIGNAL)).then(|| {
        sys::send(pid, STACK_SIGNAL);
        file
    })
}

fn frames(dump: File) -> Vec<String> {
    let text = std::io::read_to_string(dump.take(MAX_DUMP_BYTES)).unwrap_or_default();
    // A worker that was stopped during an earlier look answers that one too.
    let newest = text.rsplit("Stack (most recent call first):").next().unwrap_or_default();
    let lines = newest.lines().map(str::trim).filter(|line| !line.is_empty()).take(MAX_FRAMES);
    let mut frames: Vec<_> = lines.map(|line| excerpt(line.as_bytes())).collect();
    frames.reverse();
    frames
}
