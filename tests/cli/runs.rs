//! Finding, listing, comparing and cancelling runs on this machine.

use serde_json::{Value, json};

use crate::support::{ENDLESS, Sandbox, Start, wait_for};

fn json_of(sandbox: &Sandbox, words: &str) -> Value {
    serde_json::from_str(&sandbox.run(words).exits(0).stdout).unwrap()
}

#[test]
fn runs_are_found_by_name_listed_and_compared() {
    let sandbox = Sandbox::new();
    sandbox.run("ls").exits(0).says_once("there is no run");
    for (name, lr) in [("rate-fast", 0.01), ("rate-<slow>", 0.00001)] {
        sandbox
            .run(&format!("train c.toml --run-dir ddpl-runs/{name} --set optimizer.lr={lr}"))
            .exits(0);
    }
    sandbox
        .shell("--run-dir ddpl-runs/broken", "echo ValueError: no >&2; exit 1")
        .start()
        .finish()
        .exits(1);
    sandbox.write("ddpl-runs/newer/experiment.json", r#"{"format":99}"#);
    sandbox.write("ddpl-runs/newer/events.jsonl", "");

    let all = json_of(&sandbox, "ls --json");
    let field =
        |name: &str| Value::from_iter(all.as_array().unwrap().iter().map(|it| it[name].clone()));
    assert_eq!(field("name"), json!(["newer", "rate-fast", "rate-<slow>", "broken"]));
    assert_eq!(field("state"), json!([null, "finished", "finished", "failed"]));
    assert_eq!(all[1]["loss"], json_of(&sandbox, "status --json rate-f")["metrics"]["loss"]);
    sandbox.run("ls").says_once("ValueError: no").says_once("a newer ddpl");

    sandbox.run("status rate").exits(2).says_once("could mean 2 runs").says_once("rate-fast");
    sandbox.run("logs nothing").exits(2).says_once("ddpl ls");
    sandbox.run("eval c.toml --run-dir rate-fast").exits(0);
    let compared =
        sandbox.run("status rate-fast rate-< --html p.html").exits(0).says_once("optimizer.lr");
    assert!(
        compared
            .stdout
            .lines()
            .any(|it| it.starts_with("lowest loss") && it.ends_with("rate-fast"))
    );
    assert_eq!(
        json_of(&sandbox, "status rate-fast rate-< --json")[0]["settings"],
        json!({"optimizer.lr": 0.01})
    );
    let page = sandbox.text("p.html");
    assert!(page.contains("<title>rate-&lt;slow&gt;</title><polyline") && !page.contains("<slow>"));
}

#[test]
fn logs_follow_a_run_until_cancel_has_saved_and_stopped_it() {
    let sandbox = Sandbox::new();
    let train = "train c.toml --run-dir ddpl-runs/r --nproc-per-node 2";
    sandbox.run(train).exits(0);
    let job = sandbox.ddpl(&format!("{train} {ENDLESS}")).start();
    wait_for("steps", || sandbox.events("ddpl-runs/r", "working").into_iter().nth(1));
    let follower = sandbox.ddpl("logs r --follow").start();
    sandbox.run("resume r").exits(2).says_once("still queued or running");
    sandbox.run("cancel r").exits(0);
    assert_eq!(json_of(&sandbox, "status r --json")["state"], "cancelled");
    job.finish().exits(143).says_once("saved step");
    follower
        .finish()
        .exits(0)
        .says_once("--- run 2")
        .says_once("[0] resuming after step 64")
        .says_once("ddpl cancel was run");
    assert_eq!(sandbox.run("logs r --rank 0").stdout.matches("\nsynthetic data").count(), 2);
    sandbox.run("cancel r").exits(0).says_once("over already");
    sandbox.run("resume r").exits(2).says_once("did not come from ddpl submit");
}

#[test]
fn every_point_of_a_sweep_is_checked() {
    let sandbox = Sandbox::new();
    let script = sandbox.run("submit --dry-run --name s --sweep lr=0.1,0.2 -N2 --sweep seed=1,2 --max-parallel 3 -- train c.toml").exits(0);
    let script = script.says_once("--array=0-3%3").says_once("--set=optimizer.lr=0.2 --set=seed=1");
    assert_eq!(script.stdout.matches("/ddpl-runs/s/lr-0.2_seed-1").count(), 2);
    sandbox
        .run("submit --dry-run --sweep a=1 -- run true {a} {rundir} ${b}")
        .exits(0)
        .says_once("nothing fills in");
    ["submissions/1/job", "a-1/events.jsonl"]
        .iter()
        .for_each(|it| sandbox.write(&format!("ddpl-runs/s/{it}"), ""));
    for (words, complaint) in [
        ("--name s -- run true", "holds a sweep"),
        ("--sweep lr=0.1,-1 -- train c.toml", "in the point lr--1"),
        ("--sweep rate=1,2 -- train c.toml", "`rate`"),
        ("--sweep lr=1,2 -- run true", "no argument has {lr}"),
        ("--sweep a=1 --array=1 -- run true {a}", "makes its own array"),
        ("--name a/b -- run true", "use --run-dir"),
        ("--name a -- run --run-dir b true", "both choose"),
    ] {
        sandbox.run(&format!("submit --dry-run {words}")).exits(2).says_once(complaint);
    }
}

#[test]
fn staged_data_is_there_for_the_workers_and_gone_after_them() {
    let sandbox = Sandbox::new();
    sandbox.write("d/inner/a", "text\n");
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    archive.append_dir_all(".", sandbox.path("d")).unwrap();
    let packed = archive.into_inner().unwrap().finish().unwrap();
    sandbox.write("d.tar.gz", &packed);
    for (source, inner) in
        [("d", "/inner/a"), ("d/", "/inner/a"), ("d.tar.gz", "/inner/a"), ("d/inner/a", "")]
    {
        let done = sandbox
            .shell(
                &format!("--stage {source}"),
                &format!("echo $DDPL_STAGED; cat {{staged}}{inner}"),
            )
            .start()
            .finish()
            .exits(0);
        let copy = done.stdout.strip_suffix("\n[0] text\n").unwrap().strip_prefix("[0] ").unwrap();
        assert!(copy.contains("/stage-") && !sandbox.path(copy).exists(), "{copy}");
    }
    sandbox.write("cut.tgz", &packed[..packed.len() / 2]);
    std::fs::File::create(sandbox.path("d/huge")).unwrap().set_len(8 << 40).unwrap();
    for (source, code, complaint) in [
        ("d", 1, "too little room"),
        ("cut.tgz", 2, "cannot copy or unpack"),
        ("no", 2, "cannot stage no"),
    ] {
        sandbox
            .shell(&format!("--stage {source}"), "echo > ran")
            .start()
            .finish()
            .exits(code)
            .says_once(complaint);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn compilers_caches_are_local_unless_the_user_has_chosen() {
    let sandbox = Sandbox::new();
    let show = || sandbox.shell("", "echo $TRITON_CACHE_DIR $TORCHINDUCTOR_CACHE_DIR");
    let first = show().start().finish().stdout;
    assert_eq!(first.matches(sandbox.path("ddpl-user-").to_str().unwrap()).count(), 2);
    assert_eq!(show().start().finish().stdout, first);
    assert_eq!(
        show().env("TORCHINDUCTOR_CACHE_DIR", "/mine").start().finish().stdout,
        "[0] /mine\n"
    );
}

#[test]
fn the_first_format_of_the_code_record_is_still_compared() {
    for (script, changes) in [("echo a\n", 0), ("echo b\n", 1)] {
        let sandbox = Sandbox::new();
        sandbox.write("r/logs/run-1/code.json", include_bytes!("../fixtures/code-1/code.json"));
        sandbox.write("job.sh", script);
        let done = sandbox.run("run --run-dir r sh job.sh").exits(0);
        assert_eq!(sandbox.events("r", "code_changed").len(), changes, "{}", done.stderr);
    }
}
