//! `ddpl train`: stopping, resuming, and the run directory.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Running, Sandbox, Start, repository, wait_for};

/// Starts an endless run in `r`, and waits for its `saves`th periodic checkpoint.
fn start_and_save(sandbox: &Sandbox, options: &str, saves: usize) -> Running {
    let before = sandbox.events("r", "saved").len();
    let job = sandbox
        .ddpl(&format!("train c.toml --run-dir r --checkpoint-every 20ms {ENDLESS} {options}"))
        .start();
    wait_for("a checkpoint", || {
        (sandbox.events("r", "saved").len() >= before + saves).then_some(())
    });
    job
}

#[test]
fn the_quickstart_learns_on_two_workers() {
    let sandbox = Sandbox::new();
    fs::copy(repository("configs/quickstart.toml"), sandbox.path("quickstart.toml")).unwrap();
    let done = sandbox.run(
        "train quickstart.toml --run-dir r --set data.train_samples=2048 --set train.epochs=1",
    );
    done.exits(0).says_once("starting 2 worker(s)").says_once("synthetic data");
    assert!(
        sandbox.json_lines("r/metrics.jsonl").pop().unwrap()["test_accuracy"].as_f64().unwrap()
            > 0.5
    );
}

#[test]
fn a_run_that_is_stopped_and_killed_ends_with_the_bits_of_an_unbroken_one() {
    let sandbox = Sandbox::new();
    for (signal, code) in [
        (Signal::SIGUSR1, Some(75)),
        (Signal::SIGKILL, None),
        (Signal::SIGTERM, Some(143)),
        (Signal::SIGINT, Some(130)),
    ] {
        let job = start_and_save(&sandbox, "--nproc-per-node 3", 2);
        job.signal(signal);
        assert_eq!(job.finish().code, code);
    }
    let ends: Vec<_> = sandbox
        .events("r", "run_ended")
        .iter()
        .map(|end| ["first", "last"].map(|key| end["steps"][key].as_u64().unwrap()))
        .collect();
    assert_eq!(ends[2][0], ends[1][1] + 1);
    let steps = format!("--nproc-per-node 3 --set train.steps={}", ends[2][1] + 40);
    sandbox
        .run(&format!("train c.toml --run-dir r {steps}"))
        .exits(0)
        .says_once(&format!("resuming after step {}", ends[2][1]));
    sandbox.run(&format!("train c.toml --run-dir unbroken {steps}")).exits(0);
    assert!(sandbox.read("r/model.safetensors") == sandbox.read("unbroken/model.safetensors"));
    assert!(sandbox.reported_steps("r").is_sorted_by(|a, b| a < b));
    assert_eq!(sandbox.names_in("r/checkpoints").len(), 3);
}

#[test]
fn a_finished_run_says_so_and_can_be_made_longer_on_other_workers() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml").exits(0);
    let weights = sandbox.read("ddpl-runs/c/model.safetensors");
    fs::remove_file(sandbox.path("ddpl-runs/c/model.safetensors")).unwrap();
    sandbox
        .run("train c.toml --nproc-per-node 2")
        .exits(0)
        .says_once("already finished at step 64");
    assert!(sandbox.read("ddpl-runs/c/model.safetensors") == weights);

    sandbox
        .run("train c.toml --run-dir ddpl-runs/c --set train.epochs=3 --nproc-per-node 5")
        .exits(0)
        .says_once("epoch 3/3");
    assert_eq!(sandbox.reported_steps("ddpl-runs/c"), [32, 50, 64, 96]);
    sandbox.run("train c.toml").exits(0).says_once("past the end");
}

#[test]
fn a_changed_config_is_refused_by_name_and_nothing_is_touched() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --run-dir r").exits(0);
    let state = || {
        ["experiment.json", "events.jsonl", "metrics.jsonl", "model.safetensors"]
            .map(|name| sandbox.read(&format!("r/{name}")))
    };
    let before = state();
    for (change, complaint) in [
        ("optimizer.lr=0.5", "`optimizer.lr` was 0.01, and is now 0.5"),
        ("model.layers.0.channels=5", "`model.layers.0.channels` was 4, and is now 5"),
        ("seed=1", "`seed` was 0, and is now 1"),
    ] {
        sandbox
            .run(&format!("train c.toml --run-dir r --set {change}"))
            .exits(2)
            .says_once(complaint);
    }
    assert!(state() == before);
    sandbox
        .run("train c.toml --run-dir r --set optimizer.eps=1e-8")
        .exits(0)
        .says_once("already finished");

    let changed = "train c.toml --run-dir r --allow-changes --set train.epochs=3";
    sandbox
        .run(&format!("{changed} --set model.layers.0.channels=5"))
        .exits(2)
        .says_once("`model.0.weight` has the shape");
    // That attempt did no work, so the directory still belongs to the first config.
    sandbox.run("train c.toml --run-dir r").exits(0);
    sandbox.run(&format!("{changed} --set train.batch_size=125")).exits(0);
    assert_eq!(sandbox.reported_steps("r").pop(), Some(66));
}

#[test]
fn a_live_job_holds_its_directory_and_a_dead_one_does_not() {
    let sandbox = Sandbox::new();
    let job = start_and_save(&sandbox, "", 1);
    sandbox.run("train c.toml --run-dir r").exits(2).says_once("r is in use by process");
    job.signal(Signal::SIGKILL);
    job.finish();
    sandbox.run("train c.toml --run-dir r").exits(0);
}

#[test]
fn a_run_that_has_lost_its_directory_publishes_nothing() {
    let sandbox = Sandbox::new();
    let job = start_and_save(&sandbox, "", 1);
    sandbox.write("r/claims/2", "");
    job.finish().exits(1).says_once("another job has taken over");
}

#[test]
fn a_damaged_checkpoint_is_skipped() {
    let sandbox = Sandbox::new();
    let train =
        |epochs| sandbox.run(&format!("train c.toml --run-dir r --set train.epochs={epochs}"));
    train(1).exits(0);
    train(2).exits(0);
    let (weights, whole) =
        (sandbox.read("r/model.safetensors"), sandbox.read("r/checkpoints/step-64.safetensors"));
    sandbox.write("r/checkpoints/step-64.safetensors", &whole[..whole.len() - 1]);
    sandbox.write("r/checkpoints/.ddpl-partial-x", "left by a kill");
    train(2)
        .exits(0)
        .says_once("skipping the damaged checkpoint")
        .says_once("resuming after step 32");
    assert!(sandbox.read("r/model.safetensors") == weights);
    assert_eq!(sandbox.reported_steps("r"), [32, 50, 64]);

    let names = sandbox.names_in("r/checkpoints");
    assert_eq!(names, ["step-32.safetensors", "step-64.safetensors"]);
    names.iter().for_each(|name| sandbox.write(&format!("r/checkpoints/{name}"), ""));
    train(3).exits(2).says_once("every checkpoint");
    assert!(sandbox.read("r/model.safetensors") == weights);
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --run-dir r").exits(0);
    let good = sandbox.read("r/checkpoints/step-64.safetensors");
    let reckless = format!(
        "train c.toml --run-dir r --nproc-per-node 2 --allow-changes --set optimizer.lr=1e30 {ENDLESS}"
    );
    sandbox.run(&reckless).exits(1).says_once("training has diverged");
    assert_eq!(sandbox.names_in("r/checkpoints"), ["step-64.safetensors"]);
    assert!(sandbox.read("r/checkpoints/step-64.safetensors") == good);
}

#[test]
fn starting_weights_must_fit() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --run-dir first").exits(0);
    let from = "train c.toml --nproc-per-node 2 --run-dir r --set model.weights=";
    sandbox.run(&format!("{from}c.toml")).exits(2).says_once("is not a whole safetensors file");
    sandbox
        .run(&format!("{from}first/model.safetensors --set model.layers.0.kernel=2"))
        .exits(2)
        .says_once("`0.weight` has the shape [4, 2, 3, 3]");
    sandbox.run(&format!("{from}first/model.safetensors --set optimizer.lr=0")).exits(0);
    assert!(sandbox.read("r/model.safetensors") == sandbox.read("first/model.safetensors"));
}

#[test]
fn gpus_are_not_left_idle_in_silence() {
    let sandbox = Sandbox::new();
    // No machine has these, whether or not it has a driver.
    let train = |words| sandbox.ddpl(words).env("CUDA_VISIBLE_DEVICES", "998,999").start().finish();
    train("train c.toml").exits(2).says_once("this job has GPUs, but no usable NVIDIA driver");
    train("train c.toml --set train.device=cpu")
        .exits(0)
        .says_once("starting 2 worker(s)")
        .says_once("GPUs are idle");
}

#[test]
fn a_config_for_gpus_says_what_it_lacks_on_a_cpu() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --set train.device=cuda").exits(2).says_once("has no GPU");
    sandbox
        .run("train c.toml --set train.precision=bf16")
        .exits(0)
        .says_once("the CPU trains in f32");
    sandbox
        .run("train c.toml --set train.all_reduce_precision=bf16")
        .exits(0)
        .says_once("the CPU sums in f32");
}

#[test]
fn the_doctor_tests_the_all_reduce_without_gpus_too() {
    let sandbox = Sandbox::new();
    sandbox
        .run("doctor --nproc-per-node 3")
        .exits(0)
        .says_once("right through the ring among 3 workers");
}

/// The fixture ends in the middle of its second epoch.
#[test]
fn a_run_directory_of_format_1_resumes() {
    let (sandbox, fixture) = (Sandbox::new(), repository("tests/fixtures/format-1"));
    for name in [
        "c.toml",
        "r/experiment.json",
        "r/events.jsonl",
        "r/metrics.jsonl",
        "r/claims/1",
        "r/checkpoints/step-40.safetensors",
    ] {
        sandbox.write(name, fs::read(fixture.join(name)).unwrap());
    }
    sandbox
        .run("train c.toml --run-dir r")
        .exits(0)
        .says_once("(run 2)")
        .says_once("resuming after step 40");
    assert_eq!(sandbox.reported_steps("r"), [32, 40, 50, 64]);
    let weights = [
        sandbox.read("r/model.safetensors"),
        fs::read(fixture.join("finished.safetensors")).unwrap(),
    ];
    let [found, expected] =
        weights.each_ref().map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
    for (name, expected) in expected.iter() {
        let floats = |bytes: &[u8]| {
            bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect::<Vec<_>>()
        };
        let found = floats(found.tensor(name).unwrap().data());
        assert!(
            found
                .iter()
                .zip(floats(expected.data()))
                .all(|(found, expected)| (found - expected).abs() < 1e-4),
            "{name}"
        );
    }
}

#[test]
fn a_newer_format_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml --run-dir r").exits(0);
    let mut checkpoint = sandbox.read("r/checkpoints/step-64.safetensors");
    let marker = br#""ddpl_format":""#;
    let at = checkpoint.windows(marker.len()).position(|window| window == marker).unwrap();
    checkpoint[at + marker.len()] = b'9';
    sandbox.write("r/checkpoints/step-65.safetensors", checkpoint);
    sandbox
        .run("train c.toml --run-dir r")
        .exits(2)
        .says_once("it has format 9, from a newer ddpl");
    sandbox.write("r/experiment.json", r#"{"format": 9}"#);
    sandbox
        .run("train c.toml --run-dir r --allow-changes")
        .exits(2)
        .says_once("written by a newer ddpl");
}
