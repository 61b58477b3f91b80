//! The life of one rank: where it runs, and how it reports its end.

mod env;
mod error;

use std::ffi::CStr;
use std::time::Duration;

use ddpl_shared::channel::{Client, Request};
use ddpl_shared::error::{Context, Error, ErrorKind, Result, exit};
use nix::libc;

pub use self::env::WorkerEnv;
pub use self::error::TrainError;

/// How long a rank that lost a peer waits, so that the peer's own failure is reported first.
const PEER_FAILURE_DELAY: Duration = Duration::from_secs(5);

/// Runs one rank, and exits. Errors go to the agent, which prints one for the job.
pub fn run(
    name: &CStr,
    job: impl FnOnce(&WorkerEnv, &mut Client) -> Result<(), TrainError>,
) -> Result<u8> {
    let _ = nix::sys::prctl::set_name(name);
    let worker = WorkerEnv::from_env()?;
    let threads = rayon::ThreadPoolBuilder::new().num_threads(worker.threads).use_current_thread();
    threads.build_global().or_failed("cannot start threads")?;
    let mut channel = Client::connect(&worker.socket)?;
    let code = match job(&worker, &mut channel) {
        Ok(()) => exit::FINISHED,
        Err(TrainError::Cause(error) | TrainError::Data(error)) => {
            fail(&mut channel, error.kind != ErrorKind::Input, error)
        }
        Err(TrainError::Final(error)) => fail(&mut channel, false, error),
        Err(TrainError::Diverged { step, what }) => {
            let _ = channel.tell(&Request::Diverged { step, what });
            exit::FAILED
        }
        Err(TrainError::LostPeer(_)) if channel.is_closed_within(PEER_FAILURE_DELAY) => {
            exit::FAILED
        }
        Err(TrainError::LostPeer(cause)) => {
            eprintln!("error: the all-reduce failed: {cause}");
            exit::FAILED
        }
    };
    exit_at_once(code)
}

fn fail(channel: &mut Client, transient: bool, error: Error) -> u8 {
    // If this fails the agent has hung up, and has a cause already.
    let _ = channel.tell(&Request::Fail {
        message: error.text(),
        transient,
        node_fault: error.node_fault(),
    });
    error.code()
}

/// Ends the process without the exit handlers of NVIDIA's libraries, which would take them apart
/// under any thread that is still inside NCCL.
#[allow(unsafe_code, reason = "the standard library always runs the exit handlers")]
fn exit_at_once(code: u8) -> ! {
    // SAFETY: a null stream means all of them, and `_exit` asks nothing.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(code.into())
    }
}
