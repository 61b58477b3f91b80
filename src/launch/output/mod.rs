//! Everything that an agent prints or writes. Threads do the writing, so that neither a slow
//! terminal nor a stalled file system can hold up the loop.

mod console;
mod pipe;
pub mod progress;
mod queue;
pub mod routing;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use self::console::Console;
pub use self::console::StdStream;
pub use self::pipe::{LAST_LINES, Pipe, excerpt};
use self::queue::WriteQueue;
use crate::error::Error;
use crate::record::files;
use crate::text::inert;

type OpenFile = fn(&Path) -> io::Result<File>;

/// Files that are opened at their first write.
#[derive(Default)]
struct Appender(HashMap<Arc<Path>, File>);

impl Appender {
    fn append(&mut self, path: Arc<Path>, open: OpenFile, bytes: &[u8]) -> io::Result<()> {
        let written = match self.0.entry(Arc::clone(&path)) {
            Entry::Occupied(file) => file.into_mut().write_all(bytes),
            Entry::Vacant(slot) => open(&path).and_then(|file| slot.insert(file).write_all(bytes)),
        };
        written.map_err(|why| io::Error::other(format!("cannot write {}: {why}", path.display())))
    }
}

pub struct Output {
    console: Console,
    files: WriteQueue<Appender>,
    /// Where ddpl's own messages are kept.
    own_log: Option<Arc<Path>>,
    has_reported_file_error: bool,
}

impl Output {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            console: Console::new()?,
            files: WriteQueue::new("files", Appender::default())?,
            own_log: None,
            has_reported_file_error: false,
        })
    }

    pub fn keep_messages_in(&mut self, path: &Path) {
        self.own_log = Some(path.into());
    }

    pub fn is_terminal(&self) -> bool {
        self.console.is_terminal()
    }

    pub fn say(&mut self, text: &str) {
        let timed =
            format!("ddpl {} {text}\n", humantime::format_rfc3339_seconds(SystemTime::now()));
        self.message(
            if self.is_terminal() { format!("ddpl: {text}\n") } else { timed.clone() },
            timed,
        );
    }

    pub fn warn(&mut self, text: &str) {
        self.say(&format!("warning: {text}"));
    }

    pub fn error(&mut self, error: &Error) {
        self.message(format!("{error}\n"), format!("{error}\n"));
    }

    fn message(&mut self, shown: String, kept: String) {
        self.console.end_line(StdStream::Stderr);
        self.console.write(StdStream::Stderr, inert(&shown).into());
        if let Some(path) = self.own_log.clone() {
            self.append(path, inert(&kept).into());
        }
    }

    fn show_bar(&mut self, bar: String) {
        self.console.show_own_bar(bar);
    }

    pub fn clear_bars(&mut self) {
        self.console.draw(None);
    }

    pub fn append(&mut self, path: Arc<Path>, bytes: Vec<u8>) {
        self.files.push(bytes.len(), move |files| files.append(path, files::append_lines, &bytes));
    }

    pub fn append_binary(&mut self, path: Arc<Path>, bytes: Vec<u8>) {
        self.files.push(bytes.len(), move |files| files.append(path, files::append, &bytes));
    }

    /// Runs after the appends so far, and before later ones. It may replace their files.
    pub fn then(&mut self, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
        self.files.push(0, |files| {
            files.0.clear();
            work()
        });
    }

    pub fn are_files_overflowing(&self) -> bool {
        self.files.is_overflowing()
    }

    fn keep_worker_lines(&mut self, log: &Arc<Path>, raw: Vec<u8>) {
        if !self.are_files_overflowing() {
            self.append(Arc::clone(log), raw);
        }
    }

    /// Whether workers should wait for a reader that is slow but still reading.
    pub fn is_congested(&self) -> bool {
        self.console.queues().any(WriteQueue::is_congested) || self.files.is_congested()
    }

    pub fn is_idle(&self) -> bool {
        self.console.queues().all(WriteQueue::is_idle) && self.are_files_idle()
    }

    pub fn are_files_idle(&self) -> bool {
        self.files.is_idle()
    }

    pub fn report_trouble(&mut self) {
        if let Some(error) = self.files.take_error().filter(|_| !self.has_reported_file_error) {
            self.has_reported_file_error = true;
            self.warn(&error.to_string());
        }
    }

    /// Waits until all is written, or nothing has moved for `timeout`, or `is_interrupted`.
    pub fn flush(&mut self, timeout: Duration, is_interrupted: impl Fn() -> bool) {
        let start = Instant::now();
        let is_moving = |stalled: Option<Duration>| {
            stalled.is_some_and(|stalled| stalled.min(start.elapsed()) < timeout)
        };
        while (self.console.queues().any(|queue| is_moving(queue.stalled_for()))
            || is_moving(self.files.stalled_for()))
            && !is_interrupted()
        {
            std::thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_micros(50), Duration::from_millis(20)),
            );
        }
        self.report_trouble();
        if let lost @ 1.. = self.console.take_dropped() {
            self.warn(&format!(
                "{} KiB of the workers' output was not shown, since nothing was reading it",
                lost.div_ceil(1024)
            ));
        }
    }
}
