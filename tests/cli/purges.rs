//! A run directory on a file system that removes old files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{IDLE, Sandbox, Start};

const TRAIN: &str = "train c.toml --run-dir r --set train.log_every=8";
const PARTS: [&str; 6] =
    ["checkpoints", "model.safetensors", "events.jsonl", "experiment.json", "claims", "logs"];

fn files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let of = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(of).collect()
}

#[test]
fn whichever_files_are_gone_the_rest_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.run(TRAIN).exits(0);
    let whole = files(&sandbox.path("r"));
    for gone in 0..1 << PARTS.len() {
        let is_gone = |path: &Path| {
            let mut parts = PARTS.iter().enumerate();
            parts
                .any(|(at, it)| gone >> at & 1 == 1 && path.starts_with(sandbox.path("r").join(it)))
        };
        fs::remove_dir_all(sandbox.path("r")).unwrap();
        let left = Vec::from_iter(whole.iter().filter(|(path, _)| !is_gone(path)));
        left.iter().for_each(|(path, bytes)| sandbox.write(path.to_str().unwrap(), bytes));
        // A refusal must hold the second time too.
        for _ in 0..2 {
            let done = sandbox.run(TRAIN);
            match gone & 1 == 0 || gone & 0b110 == 0 {
                true => done.exits(0).says_once("already finished at step 64"),
                false => done.exits(2).says_once("are missing").says_once("another --run-dir"),
            };
        }
        // Like progress.json, it is replaced by any run that lasts.
        for (path, bytes) in left.into_iter().filter(|it| !it.0.ends_with("performance.json")) {
            assert!(fs::read(path).unwrap().starts_with(bytes), "{gone:b}: {}", path.display());
        }
        let runs = sandbox.events("r", "run_started").into_iter().map(|it| it["run"].as_u64());
        assert!(runs.is_sorted_by(|a, b| a < b), "{gone:b}");
    }
}

#[test]
fn other_names_among_the_logs_do_not_hide_a_live_job() {
    let sandbox = Sandbox::new();
    let _job = sandbox.shell("--run-dir r", &format!("echo > up; {IDLE}")).start();
    sandbox.line("up");
    ["r/logs/4711", "r/logs/run-9"].iter().for_each(|name| sandbox.write(name, ""));
    sandbox.run("run --run-dir r true").exits(2).says_once("is in use");
}

#[test]
fn a_run_that_goes_on_from_an_older_checkpoint_keeps_the_later_results() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{TRAIN} --set train.epochs=1")).exits(0);
    sandbox.run(&format!("{TRAIN} --set train.epochs=3")).exits(0);
    assert!(!sandbox.path("r/logs/run-2/replaced").exists());
    let (model, metrics) = (sandbox.read("r/model.safetensors"), sandbox.text("r/metrics.jsonl"));
    fs::remove_file(sandbox.path("r/checkpoints/step-96.safetensors")).unwrap();
    sandbox.run(TRAIN).exits(0).says_once("the earlier final weights are now in");
    assert!(sandbox.read("r/logs/run-3/replaced/model.safetensors") == model);
    let now =
        sandbox.text("r/metrics.jsonl") + &sandbox.text("r/logs/run-3/replaced/metrics.jsonl");
    assert!(metrics.lines().all(|line| now.contains(line)));

    fs::remove_dir_all(sandbox.path("r/checkpoints")).unwrap();
    let longer = format!("{TRAIN} --set train.epochs=9");
    sandbox.run(&longer).exits(2).says_once("which had reached step 64, are missing");
}
