//! Keeping, branching, exporting and cleaning, with the built-in trainer.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{ENDLESS, Sandbox, Start, repository, wait_for};

/// An epoch has 32 steps.
const KEEPING: &str =
    "train c.toml --set train.epochs=4 --keep 1 --keep-every 50 --keep-best test_loss";

/// Each step with the reasons for which it is kept.
fn kept(sandbox: &Sandbox, run: &str) -> BTreeMap<u64, String> {
    let all = sandbox.json(&format!("checkpoints {run}"));
    let reasons = |shown: &serde_json::Value| {
        let words = shown["kept"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        (shown["step"].as_u64().unwrap(), Vec::from_iter(words).join(" "))
    };
    all.as_array().unwrap().iter().map(reasons).collect()
}

fn contents(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let paths = glob::glob(&format!("{}/**/*", directory.display())).unwrap().flatten();
    paths.filter_map(|path| Some((path.display().to_string(), fs::read(path).ok()?))).collect()
}

fn lowest_test_loss(sandbox: &Sandbox, run: &str) -> (u64, f64) {
    let lines = sandbox.json_lines(&format!("{run}/metrics.jsonl"));
    let scores =
        lines.iter().filter_map(|line| line["step"].as_u64().zip(line["test_loss"].as_f64()));
    scores.min_by(|one, other| one.1.total_cmp(&other.1)).unwrap()
}

#[test]
fn milestones_and_the_best_are_of_their_very_steps_and_change_no_bit() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --set train.epochs=4 --run-dir plain --nproc 2").exits(0);
    sandbox.run(&format!("{KEEPING} --run-dir r --nproc 2 --checkpoint-every 1ms")).exits(0);
    assert_eq!(sandbox.read("r/model.safetensors"), sandbox.read("plain/model.safetensors"));
    let ((best, loss), all) = (lowest_test_loss(&sandbox, "r"), kept(&sandbox, "r"));
    assert!(all[&best].contains("best") && all[&128].contains("last"), "{all:?}");
    assert_eq!([&all[&50], &all[&100]], ["milestone"; 2]);
    assert!(all.keys().all(|step| [50, 100, 128, best].contains(step)), "{all:?}");
    assert_eq!(sandbox.json("status r")["best"]["value"], json!(loss));

    sandbox.run("train c.toml --set train.steps=50 --run-dir short --nproc 2").exits(0);
    sandbox.run("export r@50 50.safetensors").exits(0);
    assert_eq!(sandbox.read("50.safetensors"), sandbox.read("short/model.safetensors"));
    let scored =
        sandbox.json(&format!("eval c.toml --weights r/checkpoints/step-{best}.safetensors"));
    assert!((scored["loss"].as_f64().unwrap() - loss).abs() < 1e-5);
    sandbox
        .run("export r@50 plain/model.safetensors")
        .exits(2)
        .says_once("among a run's own files");
    sandbox.run("export plain@best best.safetensors").exits(0);
    assert_eq!(sandbox.read("best.safetensors"), sandbox.read("plain/best.safetensors"));
}

#[test]
fn marks_and_pins_outlast_the_options_that_made_them() {
    let sandbox = Sandbox::new();
    sandbox.write("c.toml", sandbox.text("c.toml") + "[launch]\nkeep_every = 20\nrun_dir = 'r'");
    sandbox.run("train c.toml --set train.epochs=1").exits(0);
    sandbox.run("checkpoints r --pin 32").exits(0).says_once("pinned, last");
    sandbox.run("checkpoints r --pin 31").exits(2).says_once("no checkpoint of step 31");
    sandbox.run("train c.toml --keep 1 --keep-every 60").exits(0);
    let expected = [(20, "milestone"), (32, "pinned"), (60, "milestone"), (64, "last")];
    assert_eq!(kept(&sandbox, "r"), expected.map(|(step, why)| (step, why.into())).into());
    sandbox.run("checkpoints r --unpin 32").exits(0);
    sandbox.run("train c.toml --keep 1 --set train.steps=65").exits(0);
    assert_eq!(Vec::from_iter(kept(&sandbox, "r").into_keys()), [20, 60, 65]);
}

#[test]
fn mistaken_options_are_refused_at_the_start() {
    let sandbox = Sandbox::new();
    for (options, said) in [
        ("--keep 0", "from 1 up"),
        ("--keep-best test_accuracy", "write test_accuracy:max"),
        ("--keep-best loss:highest", "NAME:max"),
        ("--keep-best val_loss", "choose test_loss"),
        ("--on-checkpoint true", "add --keep-every"),
        ("--from nowhere@3", "no run has the path"),
        ("--from nowhere@last", "a step's number, or best"),
    ] {
        sandbox.run(&format!("train c.toml {options}")).exits(2).says_once(said);
    }
}

#[test]
fn a_branch_goes_on_from_a_link_and_leaves_its_parent_alone() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{KEEPING} --run-dir r")).exits(0);
    let before = contents(&sandbox.path("r"));
    let same = "train c.toml --set train.epochs=4 --from r@50";
    sandbox.run(&format!("{same} --run-dir r")).exits(2).says_once("holds another");
    sandbox.run(&format!("{same} --run-dir same")).exits(0).says_once("resuming after step 50");
    assert_eq!(sandbox.read("same/model.safetensors"), sandbox.read("r/model.safetensors"));
    assert_eq!(sandbox.reported_steps("same"), sandbox.reported_steps("r"));
    assert_eq!(sandbox.json("status same")["parent"]["name"], "r");
    let inode =
        |run| sandbox.path(run).join("checkpoints/step-50.safetensors").metadata().unwrap().ino();
    assert_eq!(inode("same"), inode("r"));

    let changed = "train c.toml --from r/checkpoints/step-100.safetensors --set data.train_samples=200 --set optimizer.lr=0";
    sandbox.run(&format!("{changed} --set train.steps=110 --run-dir frozen")).exits(0);
    sandbox.run("export r@100 100.safetensors").exits(0);
    assert_eq!(sandbox.read("frozen/model.safetensors"), sandbox.read("100.safetensors"));
    sandbox.run("train c.toml --from r@100 --run-dir same").exits(2).says_once("holds another");
    sandbox
        .run("run --from r --run-dir script true")
        .exits(2)
        .says_once("from the built-in trainer");
    assert_eq!(contents(&sandbox.path("r")), before);

    fs::remove_dir_all(sandbox.path("r")).unwrap();
    sandbox
        .run("train c.toml --set train.epochs=5 --from r@50 --run-dir same")
        .exits(0)
        .says_once("resuming after step 128");
}

#[test]
fn a_divergence_keeps_the_good_checkpoints_and_names_the_way_on() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --set train.steps=10 --run-dir r").exits(0);
    let reckless =
        "train c.toml --run-dir r --allow-changes --set optimizer.lr=1e38 --nproc 2 --keep 1";
    let failed = sandbox
        .run(&format!("{reckless} --set train.steps=14"))
        .exits(1)
        .says_once("starting 2 worker");
    failed.says_once("weight` is not finite at step 14").says_once("ddpl train --from r@10 ");
    sandbox.run("train c.toml --from r@10").exits(0);
    assert!(sandbox.names_in("ddpl-runs")[0].starts_with("c-from-"));
}

#[test]
fn clean_removes_only_what_it_has_shown_and_ddpl_has_written() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --run-dir ddpl-runs/run --keep-every 10").exits(0);
    sandbox.run("checkpoints run --pin 20").exits(0);
    for name in ["step-5.safetensors", "step-7.pt", "notes.txt", ".ddpl-partial-1"] {
        sandbox.write(&format!("ddpl-runs/run/checkpoints/{name}"), "mine");
    }
    let mut damaged = sandbox.read("ddpl-runs/run/checkpoints/step-64.safetensors");
    *damaged.last_mut().unwrap() ^= 1;
    sandbox.write("ddpl-runs/run/checkpoints/step-64.safetensors", damaged);
    sandbox.run("export run x").exits(2).says_once("checksum");
    assert!(!sandbox.names_in("").iter().any(|name| name.starts_with('x')));

    let (before, bytes) =
        (contents(&sandbox.path("ddpl-runs")), sandbox.json("status run")["bytes"].as_u64());
    sandbox.run("clean ru --yes").exits(2).says_once("only a whole name");
    sandbox.run("clean run").exits(0).says_once("milestone of step 50").says_once("would free");
    assert_eq!(contents(&sandbox.path("ddpl-runs")), before);
    sandbox.run("clean run --yes").exits(0).says_once("step 64 is damaged");
    let left = "notes.txt step-20.safetensors step-5.safetensors step-60.safetensors step-64.safetensors step-7.pt";
    assert_eq!(sandbox.names_in("ddpl-runs/run/checkpoints").join(" "), left);
    assert!(sandbox.json("status run")["bytes"].as_u64() < bytes);

    let live =
        sandbox.ddpl(&format!("train c.toml {ENDLESS} --run-dir live --keep-every 30")).start();
    live.wait_for_stderr("saved step 90");
    sandbox.run("clean live --yes").exits(0).says_once("left alone, since it is running");
    assert!(kept(&sandbox, "live").contains_key(&30));
}

#[test]
fn runs_are_sorted_by_their_best() {
    let sandbox = Sandbox::new();
    for (name, rate) in [("slow", 0.0001), ("none", 0.0), ("quick", 0.01)] {
        sandbox
            .run(&format!("{KEEPING} --run-dir ddpl-runs/{name} --set optimizer.lr={rate}"))
            .exits(0);
    }
    for command in ["ls", "status none quick slow"] {
        let runs = sandbox.json(command);
        let names = Vec::from_iter(runs.as_array().unwrap().iter().map(|run| &run["name"]));
        assert_eq!(names, ["quick", "slow", "none"]);
        assert!(sandbox.run(command).stdout.contains(" best "));
    }
}

#[test]
fn the_first_formats_of_marks_and_parents_still_open() {
    let sandbox = Sandbox::new();
    let fixture = repository("tests/fixtures/kept-1");
    for (path, bytes) in contents(&fixture) {
        let name = Path::new("r").join(Path::new(&path).strip_prefix(&fixture).unwrap());
        fs::create_dir_all(sandbox.path("").join(name.parent().unwrap())).unwrap();
        sandbox.write(name.to_str().unwrap(), bytes);
    }
    let expected = [(2, "pinned"), (3, "best"), (4, "milestone last")];
    assert_eq!(kept(&sandbox, "r"), expected.map(|(step, why)| (step, why.into())).into());
    let status = sandbox.json("status r");
    assert_eq!([&status["best"]["value"], &status["parent"]["step"]], [&json!(0.75), &json!(2)]);
}

#[test]
fn kills_during_saves_branching_and_cleaning_spare_what_is_protected() {
    let seeds = std::env::var("SEEDS").map_or(3, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (sandbox, mut dice) = (Sandbox::new(), fastrand::Rng::with_seed(seed));
        let kill_soon = |words: &str, micros: u64| {
            let process = sandbox.ddpl(words).start();
            std::thread::sleep(Duration::from_micros(micros));
            process.signal(Signal::SIGKILL);
            process.finish();
            wait_for("the workers to go", || sandbox.trainer(0).is_none().then_some(()));
        };
        let is_whole = |name: String| _ = sandbox.run(&format!("export {name} out")).exits(0);
        let train = "train c.toml --run-dir r --keep 1 --keep-best test_loss --keep-every 16";
        let (mut protected, mut last) = (Vec::new(), 0);
        sandbox.run(&format!("{train} --set train.steps=40")).exits(0);
        for round in 0..6 {
            kill_soon(
                &format!("{train} {ENDLESS} --checkpoint-every 1ms"),
                dice.u64(10_000..150_000),
            );
            let all = kept(&sandbox, "r");
            let newest = *all.keys().last().unwrap();
            let milestones = (last + 1..=newest).filter(|step| step % 16 == 0);
            for step in milestones.chain(protected.iter().copied()) {
                assert!(all.contains_key(&step), "seed {seed}: {step} is not in {all:?}");
            }
            let best = &sandbox.json("status r")["best"];
            let scores = sandbox.json_lines("r/metrics.jsonl").into_iter();
            let mut saved = scores.filter(|line| line["step"].as_u64() <= Some(newest));
            assert!(
                saved.all(|line| line["test_loss"]
                    .as_f64()
                    .is_none_or(|loss| Some(loss) >= best["value"].as_f64())),
                "seed {seed}"
            );
            let pinned = dice.choice(all.into_keys()).unwrap();
            sandbox.run(&format!("checkpoints r --pin {pinned}")).exits(0);
            protected.push(pinned);

            let branch = format!(
                "train c.toml --from r@{pinned} --run-dir b{round} --set train.steps={}",
                pinned + 2
            );
            kill_soon(&branch, dice.u64(..12_000));
            kill_soon("clean r --yes", dice.u64(..8_000));
            sandbox.run(&branch).exits(0);
            assert!(
                sandbox
                    .events(&format!("b{round}"), "working")
                    .iter()
                    .all(|event| event["step"] == pinned + 1)
            );
            last = newest;
            assert_eq!(kept(&sandbox, "r").keys().last(), Some(&newest));
            protected.iter().for_each(|step| is_whole(format!("r@{step}")));
            ["r".into(), "r@best".into(), format!("b{round}")].into_iter().for_each(is_whole);
        }
    }
}
