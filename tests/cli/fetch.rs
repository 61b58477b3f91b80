//! `ddpl fetch`, against a server of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use crate::support::{Sandbox, Start};

/// Answers one request, and returns its first line.
fn serve(status: &'static str) -> (String, JoinHandle<String>) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", server.local_addr().unwrap());
    let answer = move || {
        let (stream, _) = server.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let mut request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        write!(&stream, "HTTP/1.0 {status}\r\nContent-Length: 6\r\n\r\n<html>").unwrap();
        request.remove(0)
    };
    (address, thread::spawn(answer))
}

#[test]
fn a_file_that_is_not_the_published_one_is_not_kept() {
    for (status, complaint) in [("200 OK", "its MD5 is"), ("404 Not Found", "on a login node")] {
        let (sandbox, (mirror, request)) = (Sandbox::new(), serve(status));
        sandbox.run(&format!("fetch CIFAR10 --mirror {mirror}/a/")).exits(1).says_once(complaint);
        assert_eq!(request.join().unwrap(), "GET /a/cifar-10-python.tar.gz HTTP/1.1");
        assert!(sandbox.names_in("data/cifar10").is_empty());
    }
}

#[test]
fn a_proxy_is_used_and_a_users_file_is_not_overwritten() {
    let (sandbox, (proxy, request)) = (Sandbox::new(), serve("403 Forbidden"));
    let mut fetch = sandbox.ddpl(&format!("fetch stl10 d --mirror {proxy}/far"));
    fetch.env("http_proxy", &proxy).start().finish().exits(1);
    assert_eq!(request.join().unwrap(), format!("GET {proxy}/far/stl10_binary.tar.gz HTTP/1.1"));

    sandbox.write("d/stl10_binary.tar.gz", "mine");
    fetch.start().finish().exits(2).says_once("is not the published file");
    assert_eq!(sandbox.text("d/stl10_binary.tar.gz"), "mine");
}
