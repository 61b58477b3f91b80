//! The worker channel: JSON lines between a worker and its agent. See docs/reference/channel.md.

mod client;
pub mod memory;
pub mod step_log;
pub mod store;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::memory::{MemoryReply, MemoryRequest};
use crate::error::node_fault::NodeFault;

pub use self::client::Client;

pub const VERSION: u32 = 1;
pub const MAX_LINE_BYTES: usize = 64 << 10;
pub const MAX_VALUE_DEPTH: usize = 64;

/// What the agent adds to torchrun's environment.
pub mod env {
    pub const SOCKET: &str = "DDPL_SOCKET";
    pub const RUN_DIR: &str = "DDPL_RUN_DIR";
    pub const RUN_NUMBER: &str = "DDPL_RUN_NUMBER";
    pub const NOTICE_SIGNAL: &str = "DDPL_NOTICE_SIGNAL";
    /// Set by the Python client, and of no meaning to a new job.
    pub const OWNER: &str = "_DDPL_CHANNEL_OWNER";
    /// For the hook: the copy of the source to import from.
    pub const FROZEN: &str = "_DDPL_FROZEN";
    /// For the hook: the working directory, and then those that hold the source. One on each line.
    pub const SOURCE: &str = "_DDPL_SOURCE";
    /// Set by the hook, and of no meaning to a new job.
    pub const BELOW_PYTHON: &str = "_DDPL_BELOW_PYTHON";
    /// A JSON object of what the agent has set, so that a worker's `ddpl submit` can leave it out.
    pub const ADDED: &str = "_DDPL_ADDED";
    pub const STAGED: &str = "DDPL_STAGED";
    /// For the trainer, whose config names the original.
    pub const STAGED_FROM: &str = "_DDPL_STAGED_FROM";
    /// For the hook, to which they do not make the command another. One on each line.
    pub const RESUME_WORDS: &str = "_DDPL_RESUME_WORDS";
    /// For `ddpl.resume`: the run directory to which its agent would write saves from memory.
    pub const MEMORY_SAVES: &str = "_DDPL_MEMORY_SAVES";
    /// For `ddpl.resume`: data that differs from the checkpoint's is then no reason to stop.
    pub const ALLOW_CHANGES: &str = "DDPL_ALLOW_CHANGES";
    /// For the hook: `--auto-resume`.
    pub const AUTO_RESUME: &str = "_DDPL_AUTO_RESUME";
    /// For the Python package: `--keep` and the like, as JSON.
    pub const KEEP: &str = "_DDPL_KEEP";
    /// For the Python package: where to have its checkpoints published, as JSON.
    pub const STORE: &str = "_DDPL_STORE";
    /// For the hook: the socket of a warm Python, and the list of imports that it follows.
    pub const WARM: &str = "_DDPL_WARM";
    pub const IMPORTS: &str = "_DDPL_IMPORTS";
    pub const GPU: &str = "DDPL_GPU";
}

pub type Metrics = Map<String, Value>;

/// Whether a line that cannot be parsed was meant as a `log`. Its type may be in a part cut off.
pub fn looks_like_log(line: &[u8]) -> bool {
    let text = String::from_iter(String::from_utf8_lossy(line).split_whitespace());
    text.contains(r#""type":"log""#) || text.contains(r#""values":{"#)
}

/// Such a value could be too deep for the parser once it is inside a message between agents.
pub fn is_too_deep(value: &Value, levels_left: usize) -> bool {
    let is_deep = |inner| levels_left == 0 || is_too_deep(inner, levels_left - 1);
    match value {
        Value::Array(items) => items.iter().any(is_deep),
        Value::Object(fields) => fields.values().any(is_deep),
        _ => false,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    Hello {
        version: u32,
    },
    /// Work goes on after `step`, up to `total`.
    Begin {
        step: u64,
        total: Option<u64>,
    },
    Step {
        step: u64,
    },
    Saved {
        step: u64,
        /// The worker went on while it saved, and expects no reply.
        #[serde(default)]
        background: bool,
        /// Why it could not be written.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    Log {
        step: u64,
        values: Metrics,
    },
    /// A long stretch without steps begins, or with no name ends.
    Phase {
        name: Option<String>,
        /// How long it may take.
        seconds: Option<u32>,
    },
    Put {
        key: String,
        value: String,
    },
    Get {
        key: String,
    },
    /// Why the worker is about to exit.
    Fail {
        message: String,
        /// Running again may cure it.
        #[serde(default)]
        transient: bool,
        /// From the trainer. For another program, its message is searched for signs of one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        node_fault: Option<NodeFault>,
    },
    /// Private to `ddpl.resume`: the last score belongs to the save that it has made of `step`, or to none.
    Scored {
        step: Option<u64>,
    },
    /// Private to ddpl's own workers, which exit after it. `what` is not finite.
    Diverged {
        step: u64,
        what: String,
    },
    Memory(MemoryRequest),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Welcome { version: u32 },
    Continue,
    Save,
    Stop,
    Value { value: String },
    Memory(MemoryReply),
}
