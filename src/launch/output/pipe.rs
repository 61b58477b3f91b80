//! A worker's stdout or stderr, cut into whole lines.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use mio::unix::pipe::Receiver;
use mio::{Interest, Registry, Token};

use super::routing::OutputRoute;
use super::{Output, StdStream};

const CHUNK_BYTES: usize = 32 << 10;
/// A longer line is broken.
const MAX_LINE_BYTES: usize = 1 << 20;
/// It drains the largest pipe, and yet a descendant that keeps writing cannot hold the loop.
const MAX_DRAINED_CHUNKS: usize = 64;
pub const LAST_LINES: usize = 20;
const LAST_LINE_BYTES: usize = 500;
/// How often a batch log gets a line from a progress bar.
const BAR_INTERVAL: Duration = Duration::from_secs(30);
/// How long an unfinished line rests before it is shown as a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(100);

pub struct Pipe {
    receiver: Receiver,
    /// The poll has said that there may be something to read.
    pub is_ready: bool,
    route: OutputRoute,
    partial: Vec<u8>,
    /// How much of it has been shown as a prompt, and when to show the rest.
    shown: usize,
    prompt_due: Option<Instant>,
    /// When that line was last shown, if it is a progress bar.
    bar_shown_at: Option<Instant>,
    last_lines: VecDeque<String>,
}

/// What a terminal would show of a line that a progress bar has drawn over.
fn visible(line: &[u8]) -> &[u8] {
    line.trim_ascii_end().rsplit(|&byte| byte == b'\r').next().unwrap_or_default()
}

pub fn excerpt(line: &[u8]) -> String {
    let visible = visible(line);
    String::from_utf8_lossy(&visible[..visible.len().min(LAST_LINE_BYTES)]).into_owned()
}

/// PyTorch's C++ code follows an error with dozens of these, which would push it out of a report.
pub fn is_stack_frame(line: &[u8]) -> bool {
    let is_numbered = |part: &[u8]| part.starts_with(b"frame #") && part[7].is_ascii_digit();
    line.windows(8).any(is_numbered)
}

impl Pipe {
    pub fn new(
        mut receiver: Receiver,
        route: OutputRoute,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        receiver.set_nonblocking(true)?;
        registry.register(&mut receiver, token, Interest::READABLE)?;
        Ok(Self {
            receiver,
            is_ready: false,
            route,
            partial: Vec::new(),
            shown: 0,
            prompt_due: None,
            bar_shown_at: None,
            last_lines: VecDeque::new(),
        })
    }

    pub fn prompt_due(&self) -> Option<Instant> {
        self.prompt_due
    }

    /// Reads one chunk, if there may be one.
    pub fn pump(&mut self, output: &mut Output) {
        if !self.is_ready {
            if self.prompt_due.take_if(|at| Instant::now() >= *at).is_some() {
                self.show(&self.partial[self.shown..], output);
                self.shown = self.partial.len();
            }
            return;
        }
        let mut chunk = [0; CHUNK_BYTES];
        let chunk = self.receiver.read(&mut chunk).map_or(&[][..], |len| &chunk[..len]);
        self.is_ready = !chunk.is_empty();
        if self.route.is_alone {
            self.show(chunk, output);
        }
        let (whole, rest) = chunk
            .split_at(chunk.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        if !whole.is_empty() {
            self.partial.extend_from_slice(whole);
            self.emit(output);
        }
        self.partial.extend_from_slice(rest);
        if self.partial.len() > MAX_LINE_BYTES {
            self.end_line(output);
        } else if !self.route.is_alone && rest.contains(&b'\r') {
            self.show_bar(output);
        }
        let may_be_prompt = self.route.is_interactive && !self.route.is_alone && !rest.is_empty();
        if !chunk.is_empty() {
            self.prompt_due = (may_be_prompt && !self.partial.contains(&b'\r'))
                .then(|| Instant::now() + PROMPT_DELAY);
        }
    }

    pub fn drain(&mut self, output: &mut Output) {
        self.is_ready = true;
        for _ in 0..MAX_DRAINED_CHUNKS {
            self.pump(output);
        }
    }

    pub fn finish(&mut self, output: &mut Output) {
        self.drain(output);
        self.end_line(output);
    }

    fn show(&self, text: &[u8], output: &mut Output) {
        if let Some(prefix) = self.route.prefix.as_ref().filter(|_| !text.is_empty()) {
            output.console.relay(self.route.stream, prefix, text);
        }
    }

    fn show_bar(&mut self, output: &mut Output) {
        let (Some(prefix), bar) = (&self.route.prefix, visible(&self.partial)) else { return };
        if output.is_terminal() {
            output.console.show_workers_bar(Some(format!("{prefix}{}", excerpt(bar))));
        } else if !bar.is_empty() && self.bar_shown_at.is_none_or(|at| at.elapsed() >= BAR_INTERVAL)
        {
            self.show(&[bar, b"\n"].concat(), output);
        } else {
            return;
        }
        self.bar_shown_at = Some(Instant::now());
    }

    fn end_line(&mut self, output: &mut Output) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            self.emit(output);
            output.console.end_line(self.route.stream);
        }
    }

    fn emit(&mut self, output: &mut Output) {
        let (raw, shown) = (std::mem::take(&mut self.partial), std::mem::take(&mut self.shown));
        let lines: Vec<_> = raw.split_inclusive(|&byte| byte == b'\n').collect();
        if self.route.stream == StdStream::Stderr {
            let told = lines.iter().rev().filter(|line| !is_stack_frame(line));
            let last = Vec::from_iter(told.take(LAST_LINES));
            self.last_lines.extend(last.into_iter().rev().map(|line| excerpt(line)));
            self.last_lines.drain(..self.last_lines.len().saturating_sub(LAST_LINES));
        }
        if self.bar_shown_at.take().is_some() {
            output.console.show_workers_bar(None);
            self.show(&[visible(lines[0]), b"\n", &raw[lines[0].len()..]].concat(), output);
        } else if !self.route.is_alone {
            self.show(&raw[shown..], output);
        }
        for log in &self.route.logs {
            output.keep_worker_lines(log, raw.clone());
        }
    }

    pub fn last_lines(&self) -> Vec<String> {
        let unfinished = (!self.partial.is_empty()).then(|| excerpt(&self.partial));
        self.last_lines.iter().cloned().chain(unfinished).collect()
    }
}
