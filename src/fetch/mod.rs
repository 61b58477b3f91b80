//! Downloading data sets. `curl` does the transfer, so the site's proxy and certificates apply.

mod catalogue;

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use ddpl_shared::error::{Context, Error, Result};
use flate2::bufread::MultiGzDecoder;
use md5::{Digest, Md5};

pub use self::catalogue::{CATALOGUE, Download};

/// Give up on a connection after 30 s, and on a transfer after a minute of silence.
const CURL_OPTIONS: &str =
    "--fail --location --globoff --retry 3 --connect-timeout 30 --speed-limit 1 --speed-time 60";
/// STL-10's are 2.7 GB, and ddpl has no use for them.
const LEFT_PACKED: &str = "unlabeled_X.bin";

pub fn fetch(source: &Download, mirror: Option<&str>, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)
        .or_input(format_args!("cannot create {}", directory.display()))?;
    for &(name, expected) in source.files {
        let (path, partial) = (directory.join(name), directory.join(format!("{name}.part")));
        let shown = path.display();
        match checksum(&path) {
            Ok(found) if found == expected => eprintln!("{name} is there already"),
            Ok(_) => {
                return Err(Error::input(format_args!("{shown} is not the published file"))
                    .help("remove it, or choose another directory"));
            }
            Err(_) => {
                let url = format!("{}/{name}", mirror.unwrap_or(source.site).trim_end_matches('/'));
                download(&url, &partial, expected)?;
                fs::rename(&partial, &path).or_failed(format_args!("cannot write {shown}"))?;
            }
        }
        if name.ends_with(".tar.gz") {
            unpack(&path, directory).or_failed(format_args!("cannot unpack {shown}"))?;
        }
    }
    Ok(())
}

fn download(url: &str, path: &Path, expected: &str) -> Result<()> {
    eprintln!("downloading {url}");
    let mut curl = Command::new("curl");
    curl.args(CURL_OPTIONS.split(' ')).args(["--url", url]).stdin(Stdio::null());
    let progress =
        if io::stderr().is_terminal() { "--progress-bar" } else { "--silent --show-error" };
    curl.args(progress.split(' '));
    File::create(path).or_input(format_args!("cannot write {}", path.display()))?;
    let status = curl.arg("--output").arg(path).status();
    let error = match status.map(|status| (status.success(), checksum(path))) {
        Ok((true, Ok(found))) if found == expected => return Ok(()),
        Ok((true, Ok(found))) => Error::failed(format_args!("{url} is not the published file"))
            .note(format_args!("its MD5 is {found}, and not {expected}"))
            .help("try again, or name another server with --mirror"),
        Ok(_) => Error::failed(format_args!("cannot download {url}")).help(
            "compute nodes often have no internet: run this on a login node; behind a proxy, set https_proxy and http_proxy",
        ),
        Err(why) => Error::failed(format_args!("cannot run curl: {why}"))
            .help("install it, or download the file in another way"),
    };
    let _ = fs::remove_file(path);
    Err(error)
}

fn checksum(path: &Path) -> io::Result<String> {
    let (mut file, mut md5, mut chunk) = (File::open(path)?, Md5::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut chunk)? {
            0 => return Ok(hex::encode(md5.finalize())),
            length => md5.update(&chunk[..length]),
        }
    }
}

/// Leaves whole files alone, since a job may have them mapped.
fn unpack(archive: &Path, directory: &Path) -> io::Result<()> {
    let mut archive = tar::Archive::new(MultiGzDecoder::new(BufReader::new(File::open(archive)?)));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = directory.join(entry.path()?);
        let is_whole = path.metadata().is_ok_and(|file| file.len() == entry.size());
        if entry.header().entry_type().is_file() && !is_whole && !path.ends_with(LEFT_PACKED) {
            entry.unpack_in(directory)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use flate2::write::GzEncoder;

    use super::*;

    #[test]
    fn an_archive_is_downloaded_once_and_unpacked() {
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Default::default()));
        for name in ["set/train_X.bin", "set/unlabeled_X.bin"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(6);
            header.set_mode(0o644);
            builder.append_data(&mut header, name, &b"pixels"[..]).unwrap();
        }
        let archive = builder.into_inner().unwrap().finish().unwrap();
        let (md5, server) =
            (hex::encode(Md5::digest(&archive)), TcpListener::bind("127.0.0.1:0").unwrap());
        let mirror = format!("http://{}/", server.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = server.accept().unwrap();
            let length = stream.read(&mut [0; 4096]).map(|_| archive.len()).unwrap();
            write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {length}\r\n\r\n").unwrap();
            stream.write_all(&archive).unwrap();
        });
        let source = Download { name: "", site: "", files: &[("set.tar.gz", &md5)], format: "" };
        let directory = tempfile::tempdir().unwrap();
        let unpacked = directory.path().join("set/train_X.bin");
        for _ in 0..2 {
            fetch(&source, Some(&mirror), directory.path()).unwrap();
            assert_eq!(fs::read(&unpacked).unwrap(), b"pixels");
            assert!(!unpacked.with_file_name(LEFT_PACKED).exists());
            fs::write(&unpacked, "cut").unwrap();
        }
    }
}
