use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const CONFIG: &str = r#"
[data]
format = "synthetic"
train_samples = 250
test_samples = 50
classes = 4
shape = [2, 8, 8]

[model]
layers = [
  { type = "conv", channels = 4, kernel = 3, padding = 1 },
  { type = "relu" },
  { type = "maxpool", kernel = 2 },
  { type = "flatten" },
  { type = "dropout", p = 0.1 },
  { type = "linear", features = 4 },
]

[optimizer]
type = "adamw"
lr = 0.01

[train]
epochs = 2
batch_size = 8
"#;

pub const ENDLESS: &str = "--set train.epochs=1000000";

/// A shell worker's main loop. It ends by itself if a failed test leaves it behind.
pub const IDLE: &str = "n=0; while [ $((n += 1)) -lt 2400 ]; do sleep 0.05; done";

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn wait_for<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(found) = condition() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited 90 s for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A working directory with `c.toml` in it.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.write("c.toml", CONFIG);
        // With only these on the PATH, no test can reach a real Slurm.
        fs::create_dir(sandbox.path("bin")).unwrap();
        for tool in ["sh", "sleep", "setsid", "env", "head", "yes", "true", "cat", "curl"] {
            let directories = std::env::var_os("PATH").unwrap();
            let found = std::env::split_paths(&directories)
                .map(|directory| directory.join(tool))
                .find(|path| path.exists());
            symlink(found.expect(tool), sandbox.path("bin").join(tool)).unwrap();
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).expect(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn names_in(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        let text = self.text(name);
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn events(&self, run_dir: &str, kind: &str) -> Vec<Value> {
        self.json_lines(&format!("{run_dir}/events.jsonl"))
            .into_iter()
            .filter(|event| event["event"] == kind)
            .collect()
    }

    pub fn reported_steps(&self, run_dir: &str) -> Vec<u64> {
        let reports = self.json_lines(&format!("{run_dir}/metrics.jsonl"));
        reports.iter().map(|report| report["step"].as_u64().unwrap()).collect()
    }

    /// The live processes that work in this directory, and whose name starts so.
    pub fn processes(&self, name: &str) -> Vec<i32> {
        let entries = fs::read_dir("/proc").unwrap();
        let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == self.0.path())
                && fs::read(format!("/proc/{pid}/comm"))
                    .is_ok_and(|comm| comm.starts_with(name.as_bytes()))
        })
        .collect()
    }

    pub fn trainer(&self, rank: usize) -> Option<i32> {
        self.processes("ddpl-trainer").into_iter().find(|pid| {
            fs::read_to_string(format!("/proc/{pid}/environ"))
                .is_ok_and(|all| all.split('\0').any(|pair| pair == format!("RANK={rank}")))
        })
    }

    /// Waits for a worker to write a line to a file.
    pub fn line(&self, name: &str) -> String {
        wait_for(name, || self.text(name).strip_suffix('\n').map(String::from))
    }

    pub fn pid(&self, name: &str) -> i32 {
        self.line(name).parse().unwrap()
    }

    /// `words` are split at spaces.
    pub fn ddpl(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ddpl"));
        command.args(words.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command
            .env_clear()
            .env("PATH", self.path("bin"))
            .env("TMPDIR", self.0.path())
            .env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    /// `ddpl run`, on a shell script.
    pub fn shell(&self, options: &str, script: &str) -> Command {
        let mut command = self.ddpl(&format!("run {options} sh -c"));
        command.arg(script);
        command
    }

    /// What a command prints with `--json`.
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{words} --json")).exits(0).stdout).unwrap()
    }

    pub fn run(&self, words: &str) -> Finished {
        self.ddpl(words).start().finish()
    }
}

pub trait Start {
    fn start(&mut self) -> Running;
}

impl Start for Command {
    fn start(&mut self) -> Running {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        Running { child: self.stdout(file("out")).stderr(file("err")).spawn().unwrap(), output }
    }
}

pub struct Running {
    child: Child,
    output: TempDir,
}

impl Running {
    /// For a process whose output goes elsewhere.
    pub fn adopt(child: Child) -> Self {
        Self { child, output: tempfile::tempdir().unwrap() }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap_or_default())
            .into_owned()
    }

    pub fn wait_for_stderr(&self, text: &str) {
        wait_for(text, || self.text("err").contains(text).then_some(()));
    }

    pub fn finish(mut self) -> Finished {
        let status = wait_for("ddpl to exit", || self.child.try_wait().unwrap());
        Finished { code: status.code(), stdout: self.text("out"), stderr: self.text("err") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "stdout:\n{:.2000}\nstderr:\n{:.4000}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says_once(self, text: &str) -> Self {
        assert_eq!(
            self.stdout.matches(text).count() + self.stderr.matches(text).count(),
            1,
            "{text:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
