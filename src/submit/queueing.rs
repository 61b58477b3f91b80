//! Handing a script to Slurm, and keeping in the run directory what was submitted.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;

use ddpl_shared::error::{Context, ErrorKind, Result};
use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::text::quote;

use super::job::JobSpec;
use super::paths;
use super::sbatch::{SbatchAnswer, sbatch};
use crate::cluster::slurm::controller::{self, OtherJob};
use crate::cluster::slurm::options::minutes;
use crate::record::submissions::Submission;

pub struct JobToQueue<'a> {
    pub run_dir: &'a RunDir,
    pub submission: &'a Submission,
    pub spec: &'a JobSpec,
    /// Elements of the array that are to know their own job, each with its index.
    pub members: Vec<(u32, RunDir)>,
}

impl JobToQueue<'_> {
    /// Returns what to print for a script: the last job's id. `prepare` adds files that the job needs.
    pub fn queue(self, here: &Path, prepare: impl FnOnce() -> Result<()>) -> Result<String> {
        let (run_dir, submission) = (self.run_dir, self.submission);
        let attempt = format!("cannot write to {run_dir}");
        let script = self.spec.script()?;
        for directory in [run_dir.all_logs(), run_dir.submissions()] {
            fs::create_dir_all(directory).or_input(&attempt)?;
        }
        for directory in paths::output_directories(&self.spec.options, here) {
            // Only the job's nodes may be able to.
            let _ = fs::create_dir_all(directory);
        }
        let spec = format!("{:#}\n", serde_json::json!(self.spec));
        fs::create_dir(&submission.0).or_input(&attempt)?;
        let submitted = prepare()
            .and_then(|()| {
                files::write_private(&submission.spec(), spec.as_bytes()).or_input(&attempt)
            })
            .and_then(|()| {
                files::write_private(&submission.script(), script.as_bytes()).or_input(&attempt)
            })
            .and_then(|()| self.submit_all());
        // An sbatch that gave no answer may still have queued the job, which needs its files.
        if submitted.as_ref().map_or_else(|error| error.kind == ErrorKind::Input, Vec::is_empty) {
            let _ = fs::remove_dir_all(&submission.0);
            let _ =
                [&run_dir.all_logs(), &run_dir.submissions(), run_dir.path()].map(fs::remove_dir);
        }
        let answers = submitted?;
        let Some(SbatchAnswer { id: last, cluster }) = answers.last() else {
            eprintln!("sbatch takes the job, and has not submitted it");
            return Ok(String::new());
        };
        let ids = Vec::from_iter(answers.iter().map(|answer| answer.id.clone()));
        self.record_all(&ids, cluster.as_deref())
            .or_failed(format_args!("job {last} was submitted, but ddpl {attempt}"))?;
        self.announce(&ids);
        // A person has just read it.
        Ok(if io::stdout().is_terminal() { String::new() } else { format!("{last}\n") })
    }

    /// Half a chain is taken back.
    fn submit_all(&self) -> Result<Vec<SbatchAnswer>> {
        let mut answers = Vec::<SbatchAnswer>::new();
        let mut options = self.spec.options.clone();
        for link in 1..=self.spec.chain {
            let answer = sbatch(&options, &self.submission.script()).map_err(|error| {
                let Some(first) = answers.first() else { return error };
                let ids = Vec::from_iter(answers.iter().map(|answer| &*answer.id));
                match controller::cancel(&ids, first.cluster.as_deref()) {
                    Ok(()) => error.note(format_args!(
                        "that was job {link} of the chain; the others are cancelled"
                    )),
                    Err(_) => error
                        .of_kind(ErrorKind::Failed)
                        .note(format_args!("jobs {} of the chain are queued", ids.join(", "))),
                }
            })?;
            let Some(answer) = answer else { break };
            options.remove("hold");
            options.set("dependency", format!("afterany:{}", answer.id));
            answers.push(answer);
        }
        Ok(answers)
    }

    fn record_all(&self, ids: &[String], cluster: Option<&str>) -> io::Result<()> {
        self.submission.record(ids, cluster)?;
        let value = |name| self.spec.options.value(name).and_then(minutes);
        // Once the job runs, nothing tells a site's limit from a gap.
        if let (Some(asked), Some(_), [id]) = (value("time"), value("time-min"), ids) {
            let granted = controller::pending_limit(OtherJob { id, cluster, is_this_users: true });
            if let Some(granted) = granted.filter(|&granted| granted < asked) {
                self.submission.record_granted_limit(granted)?;
            }
        }
        self.members.iter().try_for_each(|(index, member)| {
            let own = Vec::from_iter(ids.iter().map(|id| format!("{id}_{index}")));
            self.submission.add_to_member(member, &own, cluster)
        })
    }

    fn announce(&self, ids: &[String]) {
        let name = quote(&match &self.members[..] {
            [(_, only)] => only.name(),
            _ => self.run_dir.name(),
        });
        let jobs = match (ids, self.members.len()) {
            ([only], 0) => format!("job {only}"),
            ([only], count) => format!("job {only}, with {count} run(s)"),
            _ => format!("a chain of jobs {}", ids.join(", ")),
        };
        let member = self.members.first().map(|(_, member)| quote(&member.name()));
        let (follow, logs) = match member {
            Some(member) => (format!("ls {name}"), member),
            None if self.spec.options.has("array") => {
                (format!("ls {name}"), format!("{name}/INDEX"))
            }
            None => (format!("status {name}"), name.clone()),
        };
        eprintln!(
            "submitted {jobs}, in {}\n  follow it:   ddpl {follow} --watch\n  its output:  ddpl logs {logs}\n  stop it:     ddpl cancel {name}",
            self.run_dir
        );
    }
}
