//! Everything that an agent prints or writes. Threads do the writing, so that neither a slow
//! terminal nor a stalled file system can hold up the loop.

mod appender;
mod console;
mod pipe;
pub mod progress;
mod queue;
pub mod routing;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use ddpl_shared::error::Error;
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::text::duration::brief;
use ddpl_shared::text::inert;

use self::appender::Appender;
use self::console::Console;
use self::queue::WriteQueue;

pub use self::console::StdStream;
pub use self::pipe::{LAST_LINES, Pipe, excerpt, is_stack_frame};

/// A write that takes so long is no longer slow, but stalled.
const STALL_WARNING_AFTER: Duration = Duration::from_secs(10);

pub struct Output {
    console: Console,
    files: WriteQueue<Appender>,
    /// Where ddpl's own messages are kept.
    own_log: Option<Arc<Path>>,
    owes_events: Arc<AtomicBool>,
    has_reported_file_error: bool,
    /// It is set only once the user has been told of the stall.
    stalled_since: Option<Instant>,
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let appender = Appender::default();
        Ok(Self {
            owes_events: Arc::clone(&appender.owes_lines),
            stalled_since: None,
            console: Console::new()?,
            files: WriteQueue::new("files", appender)?,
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
        let shown = if self.is_terminal() { format!("ddpl: {text}\n") } else { timed.clone() };
        self.message(shown, timed);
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

    pub fn clear_bars(&mut self) {
        self.console.draw(None);
    }

    pub fn append(&mut self, path: Arc<Path>, bytes: Vec<u8>) {
        self.files.push(bytes.len(), move |files| files.append(path, files::append_lines, &bytes));
    }

    pub fn append_binary(&mut self, path: Arc<Path>, bytes: Vec<u8>) {
        self.files.push(bytes.len(), move |files| files.append(path, files::append, &bytes));
    }

    pub fn record(&mut self, run_dir: &RunDir, run: u32, event: RunEvent) {
        let (path, line) = (run_dir.events().into(), event.into_line(run));
        self.files.push(line.len(), move |files| files.record(path, line));
    }

    /// Returns whether the disk has refused an event so far, as when it is full.
    pub fn owes_events(&self) -> bool {
        self.owes_events.load(Ordering::Relaxed)
    }

    /// Has all that was appended so far reach the disk, where other nodes see it.
    pub fn write_back(&mut self) {
        self.then(|| Ok(()));
    }

    /// Runs after the appends so far, and before later ones. It may replace their files.
    pub fn then(&mut self, work: impl FnOnce() -> io::Result<()> + Send + 'static) {
        self.files.push(0, |files| {
            let closed = files.close_all();
            work().and(closed)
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

    /// Returns whether workers should wait for a reader that is slow but still reading.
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
        let stall = self.files.stalled_for().filter(|&stall| stall >= STALL_WARNING_AFTER);
        match (stall, self.stalled_since) {
            (Some(stall), None) => {
                self.stalled_since = Instant::now().checked_sub(stall);
                self.warn(&format!(
                    "the run directory's disk has not answered for {} (on {})",
                    brief(STALL_WARNING_AFTER),
                    nix::unistd::gethostname().unwrap_or_default().display()
                ));
            }
            (None, Some(since)) => {
                self.stalled_since = None;
                self.say(&format!("the disk answers again, after {}", brief(since.elapsed())));
            }
            _ => {}
        }
    }

    /// Waits until all is written, or nothing has moved for its timeout, or `is_interrupted`.
    pub fn flush(
        &mut self,
        reader_timeout: Duration,
        disk_timeout: Duration,
        is_interrupted: impl Fn() -> bool,
    ) {
        let start = Instant::now();
        let is_moving = |stalled: Option<Duration>, timeout| {
            stalled.is_some_and(|stalled| stalled.min(start.elapsed()) < timeout)
        };
        while (self.console.queues().any(|queue| is_moving(queue.stalled_for(), reader_timeout))
            || is_moving(self.files.stalled_for(), disk_timeout))
            && !is_interrupted()
        {
            let pause = start.elapsed() / 4;
            std::thread::sleep(pause.clamp(Duration::from_micros(50), Duration::from_millis(20)));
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
