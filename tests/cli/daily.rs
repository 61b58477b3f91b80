//! `init`, `submit --dry-run`, `status` and the manual.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{CONFIG, ENDLESS, IDLE, Sandbox, Start, repository, wait_for};

fn status(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&sandbox.run("status --json").stdout).unwrap_or_default()
}

#[test]
fn every_config_of_init_is_valid_and_none_is_overwritten() {
    let sandbox = Sandbox::new();
    let recipes = std::fs::read_dir(repository("configs")).unwrap();
    let recipes = recipes.map(|it| it.unwrap().path().file_stem().unwrap().display().to_string());
    for name in recipes.filter(|name| name != "quickstart") {
        sandbox.run(&format!("init {name} -o {name}.toml")).exits(0);
        sandbox.run(&format!("submit --dry-run --no-check -- train {name}.toml")).exits(0);
    }
    for name in ["resnet18", "resnet20", "resnet9", "mlp"] {
        sandbox.run(&format!("init {name} -o {name}.toml")).exits(0);
        sandbox.run(&format!("submit --dry-run -- train {name}.toml")).exits(0);
    }
    sandbox
        .run("submit --dry-run --no-check -- train mnist.toml --set data.path=$OF_THE_JOB")
        .exits(0);
    sandbox.run("init -o c.toml").exits(2).says_once("exists already");
    assert_eq!(sandbox.text("c.toml"), CONFIG);
    assert!(!sandbox.path("ddpl-runs").exists());
}

#[test]
fn submit_takes_options_from_the_config_and_the_command_line() {
    let sandbox = Sandbox::new();
    let slurm =
        "[slurm]\ntime = \"2h\"\nexclusive = true\nmem_per_gpu = \"9G\"\nsetup = \"module load a\"";
    sandbox.write("c.toml", format!("{CONFIG}{slurm}\n[launch]\nnnodes = \"2:4\""));
    let script = sandbox
        .run("submit -A x --setup=b --dry-run -- train --run-dir c.toml.d c.toml")
        .exits(0)
        .stdout;
    for part in [
        "\n#SBATCH --time=120\n",
        "\n#SBATCH --exclusive\n",
        "\n#SBATCH --mem-per-gpu=9G\n",
        "\n#SBATCH -Ax\n",
        "\n#SBATCH --nodes=2-4\n#SBATCH --no-kill\n",
        "\nmodule load a\nb\n",
        "\nsrun --no-kill ",
        "/c.toml.d/submissions/1/config.toml --run-dir ",
        " conclude $? --run-dir ",
    ] {
        assert!(script.contains(part), "{part:?} in {script}");
    }
}

#[test]
fn submit_refuses_what_would_only_fail_in_the_queue() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml").exits(0);
    for (words, complaint) in [
        ("-N2 train c.toml", "put -- before"),
        ("-- train c.toml --set train.epoch=1", "did you mean `epochs`"),
        ("-- train c.toml --set model.layers.5.features=2", "does not fit the data"),
        ("-- train c.toml --run-dir ddpl-runs/c --set seed=2", "holds a different experiment"),
        ("-- run trian.py", "there is no trian.py"),
        ("-N1 -- plan", "only train and run"),
        ("--wait -- run true", "does not wait"),
        ("-N2 -- run --nnodes 4 true", "which --nnodes does not allow"),
        ("-- run true", "there is no sbatch on the PATH"),
    ] {
        sandbox.run(&format!("submit {words}")).exits(2).says_once(complaint);
    }
}

#[test]
fn status_follows_a_run_through_a_crash_a_kill_and_its_end() {
    let sandbox = Sandbox::new();
    sandbox.run("status").exits(2).says_once("no run directory");
    let job = sandbox.ddpl(&format!("train c.toml --run-dir ddpl-runs/<r> {ENDLESS}")).start();
    let live =
        wait_for("progress", || Some(status(&sandbox)).filter(|it| it["seconds_left"].is_f64()));
    assert_eq!((&live["state"], &live["total"]), (&json!("running"), &json!(32_000_000)));
    crate::support::signal(sandbox.trainer(0).unwrap(), Signal::SIGKILL);
    job.wait_for_stderr("restarting");
    wait_for("the event", || sandbox.events("ddpl-runs/<r>", "restarting").pop());
    job.signal(Signal::SIGKILL);
    job.finish();
    let killed = status(&sandbox);
    assert_eq!((&killed["state"], &killed["runs"][0]["restarts"]), (&json!("killed"), &json!(1)));
    assert!(
        killed["seconds"]["lost_steps"].as_f64() > Some(0.9)
            && killed["seconds"]["kept_steps"].is_null()
    );

    sandbox.run("train c.toml --run-dir ddpl-runs/<r>").exits(0);
    let shown = sandbox.run("status --watch --html page.html").exits(0);
    let shown = shown
        .says_once("ddpl-runs/<r>: finished")
        .says_once("64 of 64 (100%)")
        .says_once("was killed by SIGKILL");
    assert!(shown.stdout.contains('│') && !shown.stdout.contains('\x1b'));
    let page = sandbox.text("page.html");
    assert!(
        page.contains("<h1>ddpl-runs/&lt;r&gt;</h1>")
            && page.contains("<polyline")
            && !page.contains("<r>")
    );
}

#[test]
fn status_reads_format_1_and_survives_any_damage_to_it() {
    let (sandbox, fixture) = (Sandbox::new(), repository("tests/fixtures/format-1/r"));
    let files = ["events.jsonl", "metrics.jsonl"]
        .map(|name| (name, std::fs::read(fixture.join(name)).unwrap()));
    files.iter().for_each(|(name, bytes)| sandbox.write(name, bytes));
    assert_eq!(status(&sandbox)["step"], 40);
    sandbox.write("metrics.jsonl", "{\"step\":1,\"loss\":0.5}\n{\"step\":2,\"loss\":null}\n");
    sandbox.run("status").says_once("loss NaN");
    for seed in 0..100 {
        let mut dice = fastrand::Rng::with_seed(seed);
        for (name, bytes) in &files {
            let (mut bytes, junk) =
                (bytes.clone(), dice.choice(["e308", "9999999999999999", "-", "\n"]).unwrap());
            let digits =
                Vec::from_iter((1..bytes.len()).filter(|&at| bytes[at - 1].is_ascii_digit()));
            let at = dice.choice(digits).unwrap();
            bytes.splice(at..at, junk.bytes());
            sandbox.write(name, bytes);
        }
        let done = sandbox.run("status . --html page.html");
        assert!(matches!(done.code, Some(0 | 2)), "seed {seed}: {done:?}");
    }
}

#[test]
fn the_manual_and_the_completions_have_every_flag_and_nothing_internal() {
    let sandbox = Sandbox::new();
    for words in ["man", "completions bash", "completions zsh", "completions fish"] {
        let text = sandbox.run(words).exits(0).stdout.replace('\\', "");
        assert!(
            text.contains("hang-timeout") && text.contains("dry-run") && !text.contains("internal"),
            "{words}"
        );
    }
    let page = sandbox.run("man").exits(0).stdout;
    let first = page.lines().find(|line| line.starts_with(".SH \"ddpl "));
    assert_eq!(first, Some(".SH \"ddpl train\""));
}

#[test]
fn watching_ends_with_the_outcomes_code() {
    let sandbox = Sandbox::new();
    for (name, code) in [("good", 0), ("bad", 1), ("wrong", 2)] {
        sandbox.shell(&format!("--run-dir {name}"), &format!("exit {code}")).start().finish();
        sandbox.run(&format!("status {name} --watch")).exits(code);
        sandbox.run(&format!("status {name}")).exits(0);
    }
    sandbox.run("status good bad --watch").exits(1);
}

#[test]
fn cancel_takes_no_prefix_and_says_what_was_saved() {
    let sandbox = Sandbox::new();
    let job = sandbox.shell("--run-dir ddpl-runs/lr-0.15", &format!("echo up >&2; {IDLE}")).start();
    job.wait_for_stderr("up");
    wait_for("the record", || sandbox.events("ddpl-runs/lr-0.15", "workers_started").pop());
    sandbox.run("status lr-0.1").exits(0);
    sandbox.run("cancel lr-0.1").exits(2).says_once("a whole name, such as lr-0.15");
    sandbox.run("cancel lr-0.15").exits(0).says_once("has reported no save");
    job.finish().exits(143);
    sandbox.run("status lr-0.15 --watch").exits(143);
}
