//! The compilers' caches on their way to another node, which is another `TMPDIR`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::step::Step;
use crate::support::{Finished, Running, Sandbox, Start, wait_for};

const ARCHIVES: &str = "r/logs/compile-caches";
const AFRESH: &str = "the workers compile afresh";

/// The worker tells where its cache is and what it found there, and exits as the test says.
const WORKER: &str = r#"
cat $TORCHINDUCTOR_CACHE_DIR/a.py 2> /dev/null
echo ${TORCHINDUCTOR_CACHE_DIR%/*} > $TMPDIR/cache
n=0; while [ ! -s $TMPDIR/exit ] && [ $((n += 1)) -lt 2400 ]; do sleep 0.05; done
exit $(cat $TMPDIR/exit)
"#;

struct Node {
    disk: PathBuf,
    ddpl: Running,
}

impl Node {
    fn start(sandbox: &Sandbox, name: &str) -> Self {
        Self::running(sandbox.shell("--run-dir r", WORKER), sandbox, name)
    }

    fn running(mut command: Command, sandbox: &Sandbox, name: &str) -> Self {
        let disk = sandbox.path(name);
        fs::create_dir_all(&disk).unwrap();
        for left in ["cache", "exit"] {
            let _ = fs::remove_file(disk.join(left));
        }
        Self { ddpl: command.env("TMPDIR", &disk).start(), disk }
    }

    /// It waits until the worker runs.
    fn path(&self, name: &str) -> PathBuf {
        let told = || fs::read_to_string(self.disk.join("cache")).ok();
        let cache = wait_for("the worker", || told()?.strip_suffix('\n').map(PathBuf::from));
        cache.join(name)
    }

    fn compile(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (path, partial) = (self.path(name), self.disk.join("partial"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&partial, contents).unwrap();
        fs::rename(partial, path).unwrap();
    }

    fn exit(self, code: i32) -> Finished {
        fs::write(self.disk.join("exit"), code.to_string()).unwrap();
        self.ddpl.finish().exits(code)
    }
}

fn archive(sandbox: &Sandbox) -> Option<PathBuf> {
    let name = sandbox.names_in(ARCHIVES).into_iter().find(|name| name.starts_with("v1-"))?;
    Some(sandbox.path(ARCHIVES).join(name))
}

fn members(archive: &Path) -> Vec<PathBuf> {
    let bytes = fs::read(archive).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&*bytes));
    archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().into()).collect()
}

/// Leaves a run that has compiled these files and failed.
fn after_compiling(files: &[(&str, &[u8])]) -> (Sandbox, PathBuf) {
    let sandbox = Sandbox::new();
    let node = Node::start(&sandbox, "first");
    for (name, contents) in files {
        node.compile(name, contents);
    }
    node.exit(1);
    let archive = archive(&sandbox).unwrap();
    (sandbox, archive)
}

#[test]
fn a_cache_that_grows_is_packed_in_time_for_a_kill() {
    let sandbox = Sandbox::new();
    let first = Node::start(&sandbox, "first");
    let long = format!("triton/{}", "k".repeat(200));
    for name in ["inductor/a.py", &long] {
        first.compile(name, "compiled\n");
        wait_for(name, || members(&archive(&sandbox)?).contains(&name.into()).then_some(()));
    }
    first.ddpl.signal(Signal::SIGKILL);
    first.ddpl.finish();
    assert_eq!(sandbox.names_in(ARCHIVES).len(), 1);
    assert_eq!(archive(&sandbox).unwrap().metadata().unwrap().mode() & 0o777, 0o600);

    let second = Node::start(&sandbox, "second");
    assert_eq!(fs::read(second.path(&long)).unwrap(), b"compiled\n");
    assert_eq!(second.exit(0).says_once("restored the compilers'").stdout, "[0] compiled\n");
    assert!(!sandbox.path(ARCHIVES).exists());
}

#[test]
fn every_node_starts_warm_and_packs_nothing_again() {
    let (sandbox, archive) = after_compiling(&[("inductor/a.py", b"compiled\n")]);
    let (step, inode) = (Step::new(2), archive.metadata().unwrap().ino());
    let [leader, follower] = [0, 1].map(|node| {
        let task = step.task(sandbox.shell("--run-dir r", WORKER), node);
        Node::running(task, &sandbox, &format!("node-{node}"))
    });
    leader.compile("inductor/locks/a.lock", "");
    assert_eq!(fs::read(follower.path("inductor/a.py")).unwrap(), b"compiled\n");
    leader.exit(1).says_once("restored the compilers'");
    follower.ddpl.finish();
    assert_eq!(archive.metadata().unwrap().ino(), inode);
}

#[test]
fn an_archive_that_is_damaged_or_not_private_is_not_used_but_replaced() {
    let (sandbox, archive) = after_compiling(&[("inductor/a.py", b"compiled\n")]);
    let whole = fs::read(&archive).unwrap();
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x10;
        bytes
    };
    let cases = [
        (Vec::new(), 0o600),
        (whole[..whole.len() / 2].into(), 0o600),
        (whole[..whole.len() - 1].into(), 0o600),
        (flipped(whole.len() / 2), 0o600),
        (flipped(whole.len() - 6), 0o600),
        (whole.clone(), 0o660),
    ];
    for (index, (bytes, mode)) in cases.into_iter().enumerate() {
        fs::write(&archive, bytes).unwrap();
        fs::set_permissions(&archive, Permissions::from_mode(mode)).unwrap();
        let node = Node::start(&sandbox, &format!("node-{index}"));
        assert!(!node.path("").exists(), "case {index}");
        node.compile("inductor/b.py", "again");
        node.exit(1).says_once(AFRESH);
        assert_eq!(members(&archive), [Path::new("inductor/b.py")]);
    }
}

#[test]
fn a_library_that_a_kill_has_cut_short_stays_behind() {
    let whole = fs::read("/bin/sh").unwrap();
    let headless = [&[0; 64], &whole[64..]].concat();
    let (_sandbox, archive) = after_compiling(&[
        ("inductor/whole.so", &whole),
        ("inductor/cut.so", &whole[..whole.len() - 1]),
        ("inductor/headless.so", &headless),
    ]);
    assert_eq!(members(&archive), [Path::new("inductor/whole.so")]);
}

#[test]
fn tritons_groups_name_the_new_place() {
    let group = br#"{"child_paths": {"k.cubin": "/old/triton/A/k.cubin"}}"#;
    let (sandbox, _) = after_compiling(&[
        ("triton/A/k.cubin", b"kernel"),
        ("triton/A/__grp__k.json", group),
        ("triton/B/__grp__k.json", group),
    ]);
    let node = Node::start(&sandbox, "second");
    let moved = fs::read(node.path("triton/A/__grp__k.json")).unwrap();
    let expected = json!({"child_paths": {"k.cubin": node.path("triton/A/k.cubin")}});
    assert_eq!(serde_json::from_slice::<Value>(&moved).unwrap(), expected);
    assert!(!node.path("triton/B/__grp__k.json").exists());
    node.exit(0);
}

#[test]
fn code_that_names_its_kernels_is_used_only_in_the_same_place() {
    let sandbox = Sandbox::new();
    let node = Node::start(&sandbox, "first");
    node.compile("inductor/a.py", format!("loadKernel({:?})\n", node.path("inductor/k.cubin")));
    node.exit(1);
    assert_eq!(Node::start(&sandbox, "second").exit(1).says_once(AFRESH).stdout, "");
    fs::remove_dir_all(sandbox.path("first")).unwrap();
    Node::start(&sandbox, "first").exit(1).says_once("loadKernel");
}

#[test]
fn a_run_packs_its_own_programs_cache_and_no_other() {
    let (sandbox, _) = after_compiling(&[("inductor/a.py", b"compiled\n")]);
    let archives = |run: &str| sandbox.names_in(&format!("{run}/logs/compile-caches")).len();
    let run = |command| Node::running(command, &sandbox, "first").exit(1).stdout;
    assert_eq!(run(sandbox.shell("--run-dir same", WORKER)), "[0] compiled\n");
    assert_eq!(archives("same"), 1);

    let mut other = sandbox.ddpl("run --run-dir other bin/sh -c");
    other.arg(WORKER);
    assert_eq!(run(other), "");
    assert!(!sandbox.path("other/logs/compile-caches").exists());

    let mut chosen = sandbox.shell("--run-dir chosen", WORKER);
    chosen.env("TORCHINDUCTOR_CACHE_DIR", sandbox.path("mine"));
    assert_eq!(run(chosen), "");
    assert_eq!(archives("chosen"), 0);
}

#[test]
fn clean_removes_the_archive_of_a_run_that_never_finished() {
    let (sandbox, archive) = after_compiling(&[("inductor/a.py", b"compiled\n")]);
    sandbox.run("clean r").exits(0).says_once("compilers' caches");
    assert!(archive.exists());
    sandbox.run("clean r --yes").exits(0);
    assert!(!sandbox.path(ARCHIVES).exists());
}
