//! What `ddpl submit` stores, and `ddpl resume` of each version of that. Slurm is a stand-in here.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{Sandbox, repository};

/// Its sbatch takes every job, and its queue is empty.
fn with_slurm() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("ids", "51\n");
    for (name, script) in [
        (
            "sbatch",
            "case $* in *--test-only*) exit; esac; read id <ids; echo $((id + 1)) >ids; echo $id",
        ),
        ("squeue", ""),
    ] {
        let path = format!("bin/{name}");
        sandbox.write(&path, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(sandbox.path(&path), fs::Permissions::from_mode(0o755)).unwrap();
    }
    sandbox
}

fn with_the_last_releases_runs() -> Sandbox {
    let sandbox = with_slurm();
    let fixture = repository("tests/fixtures/submissions-without-job-json");
    let copied = Command::new("cp").arg("-R").arg(fixture).arg(sandbox.path("ddpl-runs")).status();
    assert!(copied.unwrap().success());
    sandbox
}

fn script(sandbox: &Sandbox, run: &str, submission: u32) -> String {
    sandbox.text(&format!("ddpl-runs/{run}/submissions/{submission}/job.sbatch"))
}

fn commands(script: &str) -> &str {
    &script[script.find("\ncd ").unwrap()..]
}

#[test]
fn submissions_without_a_stored_job_list_and_resume_from_their_scripts() {
    let sandbox = with_the_last_releases_runs();
    let listed = sandbox.run("ls").exits(0).stdout;
    for name in ["chain", "array", "sweep/lr-1", "sweep/lr-2"] {
        assert!(listed.contains(&format!("\n{name} ")), "{listed}");
    }
    for (run, directive) in
        [("chain", "-t120"), ("array", "--array=1,2"), ("sweep", "--array=0,1%1")]
    {
        // The second time, it is from the job that the first has stored.
        for submission in [2, 3] {
            let resumed = sandbox.run(&format!("resume {run} --mem=9G")).exits(0);
            assert_eq!(resumed.stderr.contains("the code that was frozen"), run == "sweep");
            let again = script(&sandbox, run, submission);
            assert_eq!(commands(&again), commands(&script(&sandbox, run, 1)));
            assert!(again.contains(&format!("\n#SBATCH {directive}\n")), "{again}");
            assert!(again.contains("\n#SBATCH --mem=9G\n"), "{again}");
        }
    }
    assert_eq!(sandbox.text("ddpl-runs/chain/submissions/3/job"), "53\n54\n");
}

#[test]
fn a_stored_job_of_format_1_resumes_without_its_script() {
    let sandbox = with_the_last_releases_runs();
    for (run, part) in [
        ("chain", "\nmodule load pytorch\n"),
        ("array", r#" --seed="$SLURM_ARRAY_TASK_ID" a"$SLURM_ARRAY_TASK_ID"b "#),
        ("sweep", "/source train.py --lr 2 ;;\n"),
    ] {
        let (stored, submission) =
            (format!("tests/fixtures/job-1/{run}.json"), format!("ddpl-runs/{run}/submissions/1"));
        sandbox.write(&format!("{submission}/job.json"), fs::read(repository(&stored)).unwrap());
        fs::remove_file(sandbox.path(&format!("{submission}/job.sbatch"))).unwrap();
        for point in ["lr-1", "lr-2"].into_iter().filter(|_| run == "sweep") {
            sandbox
                .write(&format!("ddpl-runs/sweep/{point}/submissions/1/array-submission"), "1\n");
        }
        sandbox.run(&format!("resume {run}")).exits(0);
        assert!(script(&sandbox, run, 2).contains(part), "{}", script(&sandbox, run, 2));
    }
}

#[test]
fn what_the_user_has_added_to_the_script_stays_and_a_newer_job_is_refused() {
    let sandbox = with_slurm();
    sandbox.run("submit --name r --time 5 -- run true").exits(0);
    let edited = script(&sandbox, "r", 1).replace("--time=5", "--time=6") + "echo done\n";
    sandbox.write("ddpl-runs/r/submissions/1/job.sbatch", &edited);
    sandbox.run("resume r").exits(0);
    assert_eq!(script(&sandbox, "r", 2), edited);
    sandbox.write("ddpl-runs/r/submissions/2/job.json", r#"{"format": 2}"#);
    sandbox.run("resume r").exits(2).says_once("is from a newer ddpl");
}
