//! Small values that workers leave for each other, such as addresses.

use std::collections::HashMap;

use ddpl_shared::error::{Error, Result};

const MAX_BYTES: usize = 16 << 20;
/// It is charged for each entry, so that empty ones are limited too.
const ENTRY_BYTES: usize = 64;

#[derive(Default)]
pub struct KvStore {
    values: HashMap<String, String>,
    waiting: HashMap<String, Vec<u32>>,
    bytes: usize,
}

impl KvStore {
    /// The ranks that were waiting for the key.
    pub fn put(&mut self, key: String, value: String) -> Result<Vec<u32>> {
        self.bytes += key.len() + value.len() + ENTRY_BYTES;
        let waiting = self.waiting.remove(&key).unwrap_or_default();
        let key_len = key.len();
        self.bytes -=
            self.values.insert(key, value).map_or(0, |old| key_len + old.len() + ENTRY_BYTES);
        if self.bytes > MAX_BYTES {
            return Err(Error::failed(
                "the workers put more than the limit of 16 MiB on the channel",
            ));
        }
        Ok(waiting)
    }

    /// The value; or nothing, and then the rank waits for it.
    pub fn get(&mut self, rank: u32, key: String) -> Option<String> {
        let value = self.values.get(&key).cloned();
        if value.is_none() {
            self.waiting.entry(key).or_default().push(rank);
        }
        value
    }
}
