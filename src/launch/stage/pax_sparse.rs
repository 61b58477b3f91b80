//! Sparse files in the pax format, as macOS's tar and GNU tar's `--format=posix` store them. The
//! `tar` crate would give their packed bytes, under another name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar::Entry;

const BLOCK_BYTES: usize = 512;

#[derive(Default)]
pub struct SparseFile {
    pub name: Option<PathBuf>,
    size: u64,
    /// The offset and the length of each stretch of data, in turn.
    map: Vec<u64>,
    /// Version 1 has the map in front of the data, and version 0 in the header.
    has_map_in_data: bool,
}

fn invalid() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the map of this sparse file is damaged")
}

fn number(digits: &[u8]) -> io::Result<u64> {
    str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or_else(invalid)
}

impl SparseFile {
    /// Returns nothing for any other member.
    pub fn of(entry: &mut Entry<impl Read>) -> io::Result<Option<Self>> {
        let mut found = None::<Self>;
        // The crate cannot parse a field with a line break, as in an extended attribute.
        for field in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let Some(key) = field.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let (file, value) = (found.get_or_insert_default(), field.value_bytes());
            match key {
                b"name" => file.name = Some(OsStr::from_bytes(value).into()),
                b"size" | b"realsize" => file.size = number(value)?,
                b"major" if number(value)? > 1 => return Err(invalid()),
                b"major" => file.has_map_in_data = value == b"1",
                b"offset" | b"numbytes" | b"map" => {
                    for digits in value.split(|&byte| byte == b',') {
                        file.map.push(number(digits)?);
                    }
                }
                _ => {}
            }
        }
        Ok(found)
    }

    pub fn write(self, data: &mut impl Read, mut file: &File) -> io::Result<()> {
        let map = if self.has_map_in_data { read_map(data)? } else { self.map };
        for &[offset, length] in map.as_chunks().0 {
            file.seek(SeekFrom::Start(offset))?;
            let is_inside = offset.saturating_add(length) <= self.size;
            if !is_inside || io::copy(&mut data.take(length), &mut file)? < length {
                return Err(invalid());
            }
        }
        if data.read(&mut [0])? > 0 {
            return Err(invalid());
        }
        file.set_len(self.size)
    }
}

/// A count of pairs and then the pairs, with each number on a line, padded to whole blocks.
fn read_map(data: &mut impl Read) -> io::Result<Vec<u64>> {
    let (mut numbers, mut digits, mut block) = (Vec::<u64>::new(), Vec::new(), [0; BLOCK_BYTES]);
    while digits.len() < BLOCK_BYTES {
        data.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                digits.push(byte);
                continue;
            }
            numbers.push(number(&std::mem::take(&mut digits))?);
            if numbers.len() as u64 > numbers[0].saturating_mul(2) {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(invalid())
}
