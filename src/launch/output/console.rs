//! The agent's stdout and stderr, with a progress bar that stays below the other lines.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::queue::WriteQueue;

const ERASE_LINE: &str = "\r\x1b[K";

#[derive(Clone, Copy, PartialEq)]
pub enum StdStream {
    Stdout,
    Stderr,
}

pub struct Console {
    /// It is absent if it is the same file as stderr, so that lines stay whole and in order.
    stdout: Option<WriteQueue<File>>,
    stderr: WriteQueue<File>,
    is_terminal: bool,
    /// It is empty while none is drawn.
    bar: String,
    /// Then ddpl draws none of its own.
    has_workers_bar: bool,
    /// Whether the last line on stderr, and on a separate stdout, is unfinished.
    is_open: [bool; 2],
    /// The prefix of whoever wrote last, on each.
    writers: [String; 2],
    dropped_bytes: usize,
}

impl Console {
    pub fn new() -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|file| (file.dev(), file.ino()));
        let is_separate = identity(&stdout)? != identity(&stderr)?;
        Ok(Self {
            is_terminal: stderr.is_terminal()
                && std::env::var_os("TERM").is_none_or(|term| term != "dumb"),
            stdout: is_separate.then(|| WriteQueue::new("stdout", stdout)).transpose()?,
            stderr: WriteQueue::new("stderr", stderr)?,
            bar: String::new(),
            has_workers_bar: false,
            is_open: [false; 2],
            writers: Default::default(),
            dropped_bytes: 0,
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    pub fn queues(&self) -> impl Iterator<Item = &WriteQueue<File>> {
        self.stdout.iter().chain([&self.stderr])
    }

    fn own_queue(&self, stream: StdStream) -> Option<&WriteQueue<File>> {
        self.stdout.as_ref().filter(|_| stream == StdStream::Stdout)
    }

    /// The bar is drawn again behind the text.
    pub fn write(&self, stream: StdStream, lines: Vec<u8>) {
        match self.own_queue(stream) {
            Some(queue) => push(queue, lines),
            None if self.bar.is_empty() => push(&self.stderr, lines),
            None => {
                push(&self.stderr, [ERASE_LINE.as_bytes(), &lines, self.bar.as_bytes()].concat())
            }
        }
    }

    /// Shows a worker's text, unless the reader has stalled. It need not be whole lines.
    pub fn relay(&mut self, stream: StdStream, prefix: &str, text: &[u8]) {
        if self.own_queue(stream).unwrap_or(&self.stderr).is_overflowing() {
            self.dropped_bytes += text.len();
            return;
        }
        let (side, mut shown) = (usize::from(self.own_queue(stream).is_some()), Vec::new());
        if self.writers[side] != prefix {
            self.end_line(stream);
            prefix.clone_into(&mut self.writers[side]);
        }
        for piece in text.split_inclusive(|&byte| byte == b'\n') {
            if !std::mem::replace(&mut self.is_open[side], !piece.ends_with(b"\n")) {
                shown.extend_from_slice(prefix.as_bytes());
            }
            shown.extend_from_slice(piece);
        }
        if self.is_open[0] {
            self.draw(None);
        }
        self.write(stream, shown);
    }

    pub fn end_line(&mut self, stream: StdStream) {
        if std::mem::take(&mut self.is_open[usize::from(self.own_queue(stream).is_some())]) {
            self.write(stream, b"\n".into());
        }
    }

    pub fn take_dropped(&mut self) -> usize {
        std::mem::take(&mut self.dropped_bytes)
    }

    pub fn show_own_bar(&mut self, bar: String) {
        if !self.has_workers_bar && !self.is_open[0] {
            self.draw(Some(bar));
        }
    }

    pub fn show_workers_bar(&mut self, bar: Option<String>) {
        self.has_workers_bar = bar.is_some();
        self.draw(bar);
    }

    pub fn draw(&mut self, bar: Option<String>) {
        // With wrapping off, a narrow terminal cuts the bar short and one erase still removes it.
        let bar = bar.map(|bar| format!("\x1b[?7l{bar}\x1b[?7h")).unwrap_or_default();
        if bar != self.bar && (bar.is_empty() || self.stderr.is_idle()) {
            push(&self.stderr, format!("{ERASE_LINE}{bar}").into());
            self.bar = bar;
        }
    }
}

/// Errors are ignored: a closed stdout must not end the training.
fn push(queue: &WriteQueue<File>, bytes: Vec<u8>) {
    queue.push(bytes.len(), move |file| {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match file.write(rest) {
                Ok(written @ 1..) => rest = &rest[written..],
                // Another program may have made the shared terminal non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                _ => break,
            }
        }
        Ok(())
    });
}
