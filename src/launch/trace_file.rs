//! With `DDPL_LOG=debug`, the files that an agent's traces go to.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::AgentContext;
use super::output::Output;

pub fn is_wanted() -> bool {
    std::env::var_os("DDPL_LOG").is_some_and(|level| level.eq_ignore_ascii_case("debug"))
}

pub(super) struct TraceFiles {
    /// The agent's and the leader's, for as long as they are written.
    paths: Option<[Arc<Path>; 2]>,
}

impl TraceFiles {
    pub fn new(context: AgentContext, output: &mut Output) -> Self {
        let (agent, directory) = (context.placement.agent(), context.run_dir.traces());
        // A follower does not know the run's number yet.
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(':', "");
        let path = |name| directory.join(format!("{time}-{name}.jsonl")).into();
        let paths = is_wanted().then(|| [format!("agent-{agent}"), "leader".into()].map(path));
        if paths.is_some() && agent == 0 {
            output.say(&format!("writing traces to {}", directory.display()));
        }
        Self { paths }
    }

    /// A trace with a gap could not be replayed, so it ends if the disk falls far behind.
    pub fn write(&mut self, traces: [Vec<u8>; 2], output: &mut Output) {
        if self.paths.take_if(|_| output.are_files_overflowing()).is_some() {
            output.warn("the trace ends here, since the run directory cannot keep up with it");
        }
        let files = self.paths.iter().flatten().zip(traces).filter(|(_, lines)| !lines.is_empty());
        for (path, lines) in files {
            output.append(Arc::clone(path), lines);
        }
    }
}
