//! The files of a checkpoint of `ddpl.resume`, which `_resume/checkpoint.py` reads and writes too.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::Deserialize;

use super::tensor_file::each_chunk;

const FORMAT: u32 = 2;

#[derive(Deserialize)]
struct Manifest {
    ddpl_resume_format: u32,
    crc32: Vec<u32>,
}

pub fn path(checkpoint: &Path) -> PathBuf {
    checkpoint.join("manifest.json")
}

pub fn rank_file(checkpoint: &Path, rank: usize) -> PathBuf {
    checkpoint.join(format!("rank-{rank}.safetensors"))
}

pub fn write(checkpoint: &Path, checksums: &[u32]) -> io::Result<()> {
    let mut file = File::create(path(checkpoint))?;
    let text = format!("{{\"ddpl_resume_format\": {FORMAT}, \"crc32\": {checksums:?}}}\n");
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// Returns the checksum of each rank's file.
pub fn read(checkpoint: &Path) -> io::Result<Vec<u32>> {
    let manifest: Manifest = serde_json::from_slice(&fs::read(path(checkpoint))?)?;
    if manifest.ddpl_resume_format > FORMAT {
        return Err(io::Error::other("it was written by a newer ddpl"));
    }
    Ok(manifest.crc32)
}

pub fn check_file(file: &File, rank: usize, expected: u32) -> io::Result<()> {
    let mut checksum = flate2::Crc::new();
    each_chunk(file, 0, file.metadata()?.len(), |chunk| {
        checksum.update(chunk);
        Ok(())
    })?;
    if checksum.sum() == expected {
        return Ok(());
    }
    let why = format!("the file of rank {rank} has the wrong checksum");
    Err(io::Error::new(ErrorKind::InvalidData, why))
}

pub fn check_all(checkpoint: &Path) -> io::Result<()> {
    let checksums = read(checkpoint)?.into_par_iter().enumerate();
    checksums.try_for_each(|(rank, expected)| {
        check_file(&File::open(rank_file(checkpoint, rank))?, rank, expected)
    })
}
