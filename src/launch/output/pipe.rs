//! A worker's stdout or stderr, cut into whole lines.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use mio::unix::pipe::Receiver;
use mio::{Interest, Registry};

use super::{Output, Stream};
use crate::launch::token::Source;

const CHUNK_BYTES: usize = 32 << 10;
/// A longer line is broken.
const MAX_LINE_BYTES: usize = 1 << 20;
/// Enough for the largest pipe, so that a descendant that keeps writing cannot hold the loop.
const MAX_DRAINED_CHUNKS: usize = 64;
const LAST_LINES: usize = 20;
const LAST_LINE_BYTES: usize = 500;

pub struct Pipe {
    receiver: Receiver,
    is_ready: bool,
    stream: Stream,
    prefix: String,
    log: Arc<Path>,
    /// The start of a line.
    partial: Vec<u8>,
    last_lines: VecDeque<String>,
}

/// What a terminal would show of a line that a progress bar has drawn over.
fn excerpt(line: &[u8]) -> String {
    let visible = line.trim_ascii_end().rsplit(|&byte| byte == b'\r').next().unwrap_or_default();
    String::from_utf8_lossy(&visible[..visible.len().min(LAST_LINE_BYTES)]).into_owned()
}

impl Pipe {
    pub fn new(
        mut receiver: Receiver,
        stream: Stream,
        rank: u32,
        log: &Path,
        registry: &Registry,
        source: Source,
    ) -> io::Result<Self> {
        receiver.set_nonblocking(true)?;
        registry.register(&mut receiver, source.into(), Interest::READABLE)?;
        let prefix = format!("[{rank}] ");
        Ok(Self {
            receiver,
            is_ready: false,
            stream,
            prefix,
            log: log.into(),
            partial: Vec::new(),
            last_lines: VecDeque::new(),
        })
    }

    pub fn mark_ready(&mut self) {
        self.is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Reads one chunk, if there may be one.
    pub fn pump(&mut self, output: &mut Output) {
        if !self.is_ready {
            return;
        }
        let mut chunk = [0; CHUNK_BYTES];
        let chunk = self.receiver.read(&mut chunk).map_or(&[][..], |len| &chunk[..len]);
        self.is_ready = !chunk.is_empty();
        let whole = chunk.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        if whole > 0 {
            self.partial.extend_from_slice(&chunk[..whole]);
            self.emit(output);
        }
        self.partial.extend_from_slice(&chunk[whole..]);
        if self.partial.len() > MAX_LINE_BYTES {
            self.end_line(output);
        }
    }

    pub fn drain(&mut self, output: &mut Output) {
        self.mark_ready();
        (0..MAX_DRAINED_CHUNKS).for_each(|_| self.pump(output));
    }

    pub fn finish(&mut self, output: &mut Output) {
        self.drain(output);
        self.end_line(output);
    }

    fn end_line(&mut self, output: &mut Output) {
        if !self.partial.is_empty() {
            self.partial.push(b'\n');
            self.emit(output);
        }
    }

    fn emit(&mut self, output: &mut Output) {
        let raw = std::mem::take(&mut self.partial);
        let lines: Vec<_> = raw.split_inclusive(|&byte| byte == b'\n').collect();
        if self.stream == Stream::Stderr {
            self.last_lines.extend(
                lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(|line| excerpt(line)),
            );
            self.last_lines.drain(..self.last_lines.len().saturating_sub(LAST_LINES));
        }
        let prefixed = lines
            .iter()
            .flat_map(|line| [self.prefix.as_bytes(), line])
            .collect::<Vec<_>>()
            .concat();
        output.worker_lines(self.stream, &self.log, raw, prefixed);
    }

    pub fn last_lines(&self) -> Vec<String> {
        self.last_lines
            .iter()
            .cloned()
            .chain((!self.partial.is_empty()).then(|| excerpt(&self.partial)))
            .collect()
    }
}
