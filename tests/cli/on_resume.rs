//! `--on-resume`: which checkpoint a script gets, and when it may start without one.

use std::io::{Cursor, Write};

use crate::step::Step;
use crate::support::{Finished, Sandbox, Start};

fn archive() -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("data.pkl", zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(b"weights").unwrap();
    archive.finish().unwrap().into_inner()
}

fn run(sandbox: &Sandbox, options: &str) -> Finished {
    let words = format!("run --run-dir r --on-resume {{checkpoint}} {options} sh -c");
    sandbox.ddpl(&words).args(["echo given $0"]).start().finish()
}

#[test]
fn arguments_for_a_resume_come_only_with_a_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        "echo \"$@\"; [ $# -gt 1 ] || { echo state > $1/b.pt; echo > $1/c.pt.tmp; exit 1; }",
    );
    let run = |options: &str| {
        let mut command =
            sandbox.ddpl(&format!("run --run-dir r[1] --max-restarts 1 {options} --on-resume"));
        command.args(["--resume '{checkpoint} x'", "sh", "job.sh", "{run_dir}"]);
        command.start().finish().exits(0).stdout
    };
    let run_dir = sandbox.path("r[1]").display().to_string();
    assert_eq!(run(""), format!("[0] {run_dir}\n[0] {run_dir} --resume {run_dir}/b.pt x\n"));
    ["out/step-9", "out/step-10"].iter().for_each(|name| sandbox.write(name, "1"));
    assert!(run("--checkpoints out/step-*").ends_with("--resume out/step-10 x\n"));
}

#[test]
fn a_checkpoint_that_was_cut_off_is_passed_over() {
    let whole = archive();
    let header = br#"{"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}"#;
    let tensors = [&(header.len() as u64).to_le_bytes()[..], header, b"1234"].concat();
    let cut = |bytes: &[u8]| bytes[..bytes.len() - 1].to_vec();
    for (files, why) in [
        (vec![("1.pt", whole.clone()), ("2.pt", cut(&whole))], "it is cut off"),
        (vec![("1.pt", whole.clone()), ("2.pt", b"x\n".into())], "it is cut off"),
        (
            vec![("1.safetensors", tensors.clone()), ("2.safetensors", cut(&tensors))],
            "it is cut off",
        ),
        (vec![("1.h5", vec![7; 99]), ("2-latest", b"12".into())], "it has 2 bytes"),
        (vec![("1/a.pt", whole.clone()), ("2/a.pt", cut(&whole))], "a.pt is cut off"),
        (
            vec![("1/a.pt", whole.clone()), ("1/b", b"{}".into()), ("2/a.pt", whole.clone())],
            "it has no b",
        ),
    ] {
        let sandbox = Sandbox::new();
        files
            .iter()
            .for_each(|(name, bytes)| sandbox.write(&format!("r/checkpoints/{name}"), bytes));
        let given = run(&sandbox, "").exits(0).says_once(why).stdout;
        assert!(given.contains("/r/checkpoints/1"), "{given}");
    }
}

#[test]
fn a_script_that_has_saved_does_not_start_afresh() {
    let sandbox = Sandbox::new();
    sandbox.write("r/last.pt", "PK");
    run(&sandbox, "").exits(2).says_once("will not start afresh");
    run(&sandbox, "--allow-changes").exits(0).says_once("so the script starts afresh");

    let saves_in = |place: &str| {
        let sandbox = Sandbox::new();
        sandbox.write("job.sh", format!("[ $1 ] && exit; cat saved >r/{place}; exit 1"));
        sandbox.write("saved", archive());
        std::fs::create_dir_all(sandbox.path("r").join(place).parent().unwrap()).unwrap();
        sandbox.run("run --run-dir r --max-restarts 1 --on-resume {checkpoint} sh job.sh")
    };
    saves_in("lightning_logs/version_0/checkpoints/last.ckpt").exits(0).says_once("resuming from");
    saves_in("out/fold-1/last.pth").exits(2).says_once("out/fold-1/last.pth may be one");
}

#[test]
fn a_requeue_with_no_checkpoint_goes_on_only_if_ddpl_knows_where_it_would_be() {
    for (words, code, text) in [
        ("sh -c false", 2, "may have saved elsewhere"),
        ("sh -c false {run_dir}", 1, "so the script starts afresh"),
        ("--checkpoints out/*.pt sh -c false", 1, "so the script starts afresh"),
    ] {
        let (sandbox, job) = (Sandbox::new(), Step::new(1));
        let command = || sandbox.ddpl(&format!("run --on-resume {{checkpoint}} {words}"));
        assert!(!job.again(command(), 0, 0).start().finish().stderr.contains("afresh"));
        job.again(command(), 0, 1).start().finish().exits(code).says_once(text);
    }
}
