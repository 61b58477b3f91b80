//! The files that an agent adds to. It runs on the thread of their queue.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ddpl_shared::run_dir::files;

/// A few megabytes. Past that, a record that cannot be written loses its oldest lines.
const MAX_OWED_LINES: usize = 10_000;

pub type OpenFile = fn(&Path) -> io::Result<File>;

#[derive(Default)]
pub struct Appender {
    /// A file stays open from its first write on.
    open: HashMap<Arc<Path>, File>,
    /// Lines of the record that the disk has refused so far, each with its file.
    owed: VecDeque<(Arc<Path>, Vec<u8>)>,
    pub owes_lines: Arc<AtomicBool>,
}

fn cannot_write(path: &Path, why: io::Error) -> io::Error {
    io::Error::other(format!("cannot write {}: {why}", path.display()))
}

impl Appender {
    pub fn append(&mut self, path: Arc<Path>, open: OpenFile, bytes: &[u8]) -> io::Result<()> {
        let written = match self.open.entry(Arc::clone(&path)) {
            Entry::Occupied(file) => file.into_mut().write_all(bytes),
            Entry::Vacant(slot) => open(&path).and_then(|file| slot.insert(file).write_all(bytes)),
        };
        written.map_err(|why| {
            // Opening it again ends a line that was cut short.
            self.open.remove(&path);
            cannot_write(&path, why)
        })
    }

    /// Unlike other lines, it is tried again if the disk refuses it.
    pub fn record(&mut self, path: Arc<Path>, line: Vec<u8>) -> io::Result<()> {
        if self.owed.len() == MAX_OWED_LINES {
            self.owed.pop_front();
        }
        self.owed.push_back((path, line));
        self.write_owed()
    }

    /// NFS writes a file back when it is closed.
    pub fn close_all(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for (path, file) in std::mem::take(&mut self.open) {
            result = result.and(files::write_back(&file).map_err(|why| cannot_write(&path, why)));
        }
        self.write_owed().and(result)
    }

    fn write_owed(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        while result.is_ok()
            && let Some((path, line)) = self.owed.front()
        {
            result = files::append_line(path, line).map_err(|why| cannot_write(path, why));
            if result.is_ok() {
                self.owed.pop_front();
            }
        }
        self.owes_lines.store(result.is_err(), Ordering::Relaxed);
        result
    }
}
