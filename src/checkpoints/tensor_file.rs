//! The header of a file in safetensors' layout. The data is read and not mapped, since it may be
//! larger than the memory, or be cut short by its writer.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

const METADATA: &str = "__metadata__";
const MAX_HEADER_BYTES: u64 = 1 << 30;
/// Stays in the processor's cache from the read to its use.
const CHUNK_BYTES: u64 = 256 << 10;

pub struct TensorFile {
    pub metadata: Value,
    pub tensors: Vec<Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Its place in the file.
    pub start: u64,
    pub bytes: u64,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl TensorFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::read(&File::open(path)?)
    }

    /// Fails if the file ends before a tensor does.
    pub fn read(file: &File) -> io::Result<Self> {
        let (mut length, size) = ([0; 8], file.metadata()?.len());
        file.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length);
        let cut_off = || io::Error::new(ErrorKind::InvalidData, "it is cut off");
        if length > size.min(MAX_HEADER_BYTES) {
            return Err(cut_off());
        }
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        let mut entries: Map<String, Value> = serde_json::from_slice(&header)?;
        let metadata = entries.shift_remove(METADATA).unwrap_or_default();
        let tensor = |(name, entry): (String, Value)| {
            let Entry { dtype, shape, data_offsets: [start, end] } = serde_json::from_value(entry)?;
            if start > end || end.saturating_add(8 + length) > size {
                return Err(cut_off());
            }
            Ok(Tensor { name, dtype, shape, start: 8 + length + start, bytes: end - start })
        };
        Ok(Self { metadata, tensors: entries.into_iter().map(tensor).collect::<io::Result<_>>()? })
    }
}

/// All of a file that comes before the data of these tensors, which follow in this order.
pub fn header<'a>(metadata: Value, tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<u8> {
    let (mut entries, mut end) = (Map::from_iter([(METADATA.into(), metadata)]), 0_u64);
    for Tensor { name, dtype, shape, bytes, .. } in tensors {
        let offsets = [end, end.saturating_add(*bytes)];
        entries
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let mut text = Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

/// It leaves the file's position alone.
pub fn each_chunk(
    file: &File,
    start: u64,
    bytes: u64,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES.min(bytes) as usize];
    for at in (0..bytes).step_by(CHUNK_BYTES as usize) {
        let chunk = &mut buffer[..CHUNK_BYTES.min(bytes - at) as usize];
        file.read_exact_at(chunk, start + at)?;
        take(chunk)?;
    }
    Ok(())
}
