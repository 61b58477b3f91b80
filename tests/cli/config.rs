//! Configs as people write them, right and wrong.

use crate::support::{CONFIG, Sandbox, Start};

#[test]
fn other_spellings_give_the_same_weights() {
    let sandbox = Sandbox::new();
    sandbox.run("train c.toml").exits(0);
    let spellings = [
        CONFIG.replace('\n', "\r\n"),
        format!("\u{feff}{CONFIG}"),
        CONFIG
            .replace("0.01", "1e-2")
            .replace("batch_size = 8", "batch_size = 8.0")
            .replace("adamw", "AdamW"),
        CONFIG
            .replace("epochs = 2", "steps = 64")
            .replace("[data]", "[data]\nmean = [0, 0]\nstd = 1"),
        format!(
            "{CONFIG}[launch]\ncheckpoint_every = 00:10:00\nlead = \"2m\"\nnproc_per_node = 1\nnotice_signal = \"SIGUSR2\""
        ),
    ];
    for (index, text) in spellings.iter().enumerate() {
        sandbox.write(&format!("{index}.toml"), text);
        sandbox.run(&format!("train {index}.toml")).exits(0);
        assert!(
            sandbox.read(&format!("ddpl-runs/{index}/model.safetensors"))
                == sandbox.read("ddpl-runs/c/model.safetensors"),
            "{text}"
        );
    }
}

#[test]
fn every_launch_flag_is_read_as_a_key() {
    let sandbox = Sandbox::new();
    let refusal = sandbox.run("train c.toml --set launch.x=1").exits(2).stderr;
    let keys = Vec::from_iter(refusal.split_once("the choices are ").unwrap().1.trim().split(", "));
    assert!(keys.len() >= 17 && !keys.contains(&"allow_changes"), "{keys:?}");
    for key in keys {
        sandbox.write("wrong.toml", format!("{CONFIG}[launch]\n{key} = []"));
        sandbox.run("train wrong.toml").exits(2).says_once(&format!("`launch.{key}` must be"));
    }
}

#[test]
fn a_mistake_is_shown_with_its_line_and_creates_nothing() {
    let sandbox = Sandbox::new();
    for (right, wrong, line, complaint) in [
        ("epochs", "epoch", 24, "did you mean `epochs`?"),
        ("lr =", "learning_rate =", 21, "did you mean `lr`?"),
        ("[optimizer]", "[optimiser]", 19, "did you mean `optimizer`?"),
        ("channels", "out_channels", 11, "did you mean `channels`?"),
        ("type = \"relu\"", "typ = \"relu\"", 12, "did you mean `type`?"),
        ("\"maxpool\"", "\"maxpool2d\"", 13, "did you mean `maxpool`?"),
        (
            "\"linear\", features = 4",
            "\"linear\"",
            16,
            "the key `model.layers.5.features` is missing",
        ),
        ("0.01", "\"0.01\"", 21, "must be a number that is 0 or more, not the text \"0.01\""),
        ("0.01", "nan", 21, "`optimizer.lr` must be a number"),
        ("0.01", "0,01", 21, "invalid TOML"),
        ("= 0.01", "=\u{a0}0.01", 21, "there is a U+00A0 here"),
        ("\"adamw\"", "“adamw”", 20, "there is a U+201C here"),
        ("p = 0.1", "p = 1", 15, "at least 0 and below 1"),
        ("batch_size = 8", "batch_size = 0", 25, "must be a whole number from 1"),
        ("batch_size = 8", "batch_size = 8\nsteps = 3", 26, "are both given"),
        ("batch_size = 8", "batch_size = 8\nprecision = \"fp16\"", 26, "cannot be \"fp16\""),
        ("batch_size = 8", "batch_size = 8\n[launch]\nlead = 5", 27, "write 5s or 5m"),
        (
            "[model]",
            "[model]\nweights = \"$NO_SUCH/w\"",
            10,
            "the environment variable NO_SUCH is not set",
        ),
    ] {
        sandbox.write("c.toml", CONFIG.replacen(right, wrong, 1));
        sandbox
            .run("train c.toml")
            .exits(2)
            .says_once(complaint)
            .says_once(&format!("c.toml:{line}:"));
    }
    sandbox.write("c.toml", "#".repeat(2 << 20));
    sandbox.run("train c.toml").exits(2).says_once("limit of 1 MiB");
    assert_eq!(sandbox.names_in(""), ["bin", "c.toml"]);
}

#[test]
fn a_bad_override_is_named() {
    let sandbox = Sandbox::new();
    for argument in [
        "lr",
        "trian.epochs=1",
        "train.epochs=many",
        "model.layers.9.p=1",
        "optimizer.lr.x=1",
        "..=1",
    ] {
        sandbox
            .run(&format!("train c.toml --set {argument}"))
            .exits(2)
            .says_once(&format!("--set {argument}"));
    }
}

#[test]
fn overrides_and_array_elements_get_directories_of_their_own() {
    let sandbox = Sandbox::new();
    let element = [
        ("SLURM_JOB_ID", "8"),
        ("SLURM_ARRAY_JOB_ID", "7"),
        ("SLURM_ARRAY_TASK_ID", "3"),
        ("SLURMD_NODENAME", "node"),
    ];
    sandbox.run("train c.toml --set seed=1").exits(0);
    sandbox.ddpl("train c.toml").envs(element).start().finish().exits(0);
    assert_eq!(sandbox.names_in("ddpl-runs"), ["c-3", "c-bb8c5544"]);
}

#[test]
fn a_flag_wins_over_the_config() {
    let sandbox = Sandbox::new();
    sandbox
        .write("c.toml", format!("{CONFIG}[launch]\nnproc_per_node = 3\nrun_dir = \"$WHERE/a b\""));
    sandbox
        .ddpl("train c.toml --nproc-per-node 2")
        .env("WHERE", "x")
        .start()
        .finish()
        .exits(0)
        .says_once("2 worker(s) on 1 node(s), in x/a b");
}

#[test]
fn a_model_that_does_not_fit_is_reported_once_and_can_be_mended() {
    let sandbox = Sandbox::new();
    sandbox
        .run("train c.toml --run-dir r --nproc-per-node 3 --set model.layers.5.features=3")
        .exits(2)
        .says_once("3 outputs, but the data has 4 classes");
    sandbox.run("train c.toml --run-dir r").exits(0);
}
