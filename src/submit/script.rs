//! The batch script of a job.

use ddpl_shared::error::exit::UNFINISHED;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::text::quote;

use super::job::{JobCommand, JobCommands, JobLaunch, JobSpec, Word, Work};
use crate::cluster::slurm::options::DIRECTIVE;
use crate::cluster::slurm::submitted::AUTO_TIME_MIN;

const INDEX_IN_SHELL: &str = "\"$SLURM_ARRAY_TASK_ID\"";

/// Unlike `set -e`, the trap lets a function or a sourced file get over a failure of its own.
const BEFORE_SETUP: &str = r#"# A set-up line that fails ends the job. It may hold a secret, so the log that quotes it becomes private.
setup_failed() {
    [ ${#BASH_SOURCE[@]} = 2 ] || return 0
    [ ! -f /dev/stderr ] || chmod go= /dev/stderr
    echo "error: this set-up line failed with status $1: $(sed -n "$2p" "$0")" >&2
    echo "  help: mend it, or end it with '|| true' if that does no harm" >&2
    exit "$1"
}
trap 'setup_failed $? $LINENO' ERR
"#;
/// A sourced file may have set those options for itself.
const AFTER_SETUP: &str = "trap - ERR; set +eu\n";

impl JobSpec {
    pub fn script(&self) -> Result<String> {
        let mut script = String::from("#!/bin/bash\n# Written by ddpl submit.\n\n");
        for directive in self.options.words(quote_directive) {
            if directive.contains(['\n', '\r', '\0']) {
                return Err(Error::input(format_args!(
                    "an option of sbatch cannot have a line break: {directive:?}"
                )));
            }
            script += &format!("{DIRECTIVE} {directive}\n");
        }
        if self.is_time_min_auto {
            script += &format!("{AUTO_TIME_MIN}\n");
        }
        Ok(match &self.work {
            Work::Launch(launch) => format!("{script}\n{}", body(launch)),
            Work::Script(body) => format!("{script}\n{body}"),
        })
    }
}

/// In a line of `#SBATCH`, `$` means nothing and a backslash works inside quotes too.
fn quote_directive(value: &str) -> String {
    if quote(value) == value {
        return value.into();
    }
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
}

fn in_shell(word: &Word) -> String {
    let quote_part = |part: &String| if part.is_empty() { String::new() } else { quote(part) };
    match word {
        Word::Text(text) => quote(text),
        Word::AroundIndex(parts) => {
            Vec::from_iter(parts.iter().map(quote_part)).join(INDEX_IN_SHELL)
        }
    }
}

fn arguments_of(command: &JobCommand) -> String {
    Vec::from_iter(command.arguments.iter().map(in_shell)).join(" ")
}

fn body(launch: &JobLaunch) -> String {
    let ddpl = quote(&launch.ddpl);
    let mut start = format!("cd {} || exit\n\n", quote(&launch.directory));
    if !launch.setup.is_empty() {
        let lines = launch.setup.join("\n").replace("\r\n", "\n");
        start += &format!("{BEFORE_SETUP}{lines}\n{AFTER_SETUP}\n");
    }
    let (arguments, run_dir) = match &launch.commands {
        JobCommands::One(command) => (arguments_of(command), in_shell(&command.run_dir)),
        JobCommands::Sweep(points) => {
            start += "case $SLURM_ARRAY_TASK_ID in\n";
            for (index, point) in points.iter().enumerate() {
                let (run_dir, arguments) = (in_shell(&point.run_dir), arguments_of(point));
                start += &format!("{index}) run_dir={run_dir}; set -- {arguments} ;;\n");
            }
            start += "esac\n\n";
            ("\"$@\"".into(), "\"$run_dir\"".into())
        }
    };
    if launch.is_chained {
        start += &format!(
            "# Ends this job if an earlier one of its chain has finished, failed or been cancelled.\n\
             {ddpl} internal-chain {run_dir}; status=$?; [ $status = {UNFINISHED} ] || exit $status\n\n"
        );
    }
    let on_loss = if launch.may_shrink { "--no-kill" } else { "--kill-on-bad-exit" };
    let chained = if launch.is_chained { " --chained" } else { "" };
    format!(
        "{start}\
             # Outlive Slurm's signals, so that srun can pass on ddpl's last lines.\n\
             trap : TERM USR1 USR2\n\n\
             srun {on_loss} --export=ALL ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=\"$SLURM_CPUS_PER_TASK\"}} \\\n    {ddpl} {arguments} ||\n    \
             # Requeues the job if that is still due, and exits with 0 only if the work is finished.\n    \
             {ddpl} conclude $?{chained} --run-dir {run_dir} || exit\n\n\
             # Commands added here run once, when the work is finished.\n"
    )
}
