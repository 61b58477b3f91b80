//! Times a real leader among many agents. Each of the others is a thread that goes through the
//! real handshake and protocol on loopback, for a worker that it only pretends to have.
//!
//! Usage: agents DDPL COUNT

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ddpl::cluster::{Cpus, Placement, ProcessEnv};
use ddpl::job::layout::TaskResources;
use ddpl::job::protocol::{ExitKind, Order, Report, WorkerOrder, WorkerReport};
use ddpl::launch::Endpoints;
use ddpl::launch::control::Rendezvous;
use ddpl_shared::channel::{Client, Reply, Request};
use ddpl_shared::run_dir::RunDir;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const TIMEOUT: Duration = Duration::from_secs(120);

/// The leader's own worker.
fn work(socket: &str) {
    let mut channel = Client::connect(socket.as_ref()).unwrap();
    let is_stop = |&step: &u64| {
        thread::sleep(Duration::from_millis(1));
        channel.ask(&Request::Step { step }).unwrap() == Reply::Stop
    };
    let step = (1..).find(is_stop).unwrap();
    channel.ask(&Request::Saved { step, background: false, error: None }).unwrap();
}

/// Tells `milestones` when it is started, and when it learns that all have saved.
fn follow(agent: usize, stream: &TcpStream, milestones: &Sender<()>) {
    let send = |report: Report| {
        (&mut &*stream).write_all(format!("{}\n", serde_json::json!(report)).as_bytes()).unwrap()
    };
    let tell = |report| send(Report::Workers(1, report));
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    send(Report::Join {
        agent,
        task: TaskResources { cpus: Cpus::observe(), ..TaskResources::default() },
    });
    let mut reader = BufReader::new(stream);
    let mut line = String::new();
    let rank = agent as u32;
    loop {
        match reader.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                send(Report::Ping);
                continue;
            }
            read => drop(read.unwrap()),
        }
        match serde_json::from_str(&std::mem::take(&mut line)).unwrap() {
            Order::Start(_) => {
                tell(WorkerReport::UsesChannel);
                milestones.send(()).unwrap();
            }
            Order::Workers(_, WorkerOrder::Hold) => tell(WorkerReport::Held(Some(1))),
            Order::Workers(_, WorkerOrder::Save { after: Some(step), .. }) => {
                let saved = Request::Saved { step: step + 1, background: false, error: None };
                tell(WorkerReport::Request(rank, saved))
            }
            Order::Workers(_, WorkerOrder::Release { .. }) => {
                milestones.send(()).unwrap();
                tell(WorkerReport::Exited(rank, ExitKind::Stopped));
                tell(WorkerReport::Done);
            }
            Order::Ended(..) => return,
            _ => {}
        }
    }
}

fn peak_mib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let (_, rest) = status.split_once("VmHWM:").unwrap();
    rest.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

fn main() {
    if let Ok(socket) = env::var("DDPL_SOCKET") {
        return work(&socket);
    }
    let agents: usize = env::args().nth(2).unwrap().parse().unwrap();
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let variables = |node: usize| {
        [
            ("SLURM_JOB_ID", std::process::id().to_string()),
            ("SLURM_STEP_ID", "0".into()),
            ("SLURM_STEP_NODELIST", format!("n[1-{agents}]")),
            ("SLURM_STEP_TASKS_PER_NODE", format!("1(x{agents})")),
            ("SLURM_NODEID", node.to_string()),
            ("SLURM_LOCALID", "0".into()),
        ]
        .map(|(name, value)| (name.to_string(), value))
    };
    let process_env = ProcessEnv { variables: variables(1).into(), ..Default::default() };
    let endpoints = Endpoints { master_addr: Some("127.0.0.1".into()), ..Default::default() };
    let rendezvous = Rendezvous::new(&Placement::derive(&process_env).unwrap(), &endpoints, None);
    let directory = tempfile::tempdir().unwrap();
    let run_dir = RunDir::new(directory.path().into());

    let start = Instant::now();
    let mut leader = Command::new(env::args().nth(1).unwrap())
        .args(["run", "--master-addr=127.0.0.1", "--run-dir"])
        .args([directory.path(), &env::current_exe().unwrap()])
        .env_clear()
        .env("PATH", directory.path())
        .envs(variables(0))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert!(rendezvous.is_leader_up(TIMEOUT));
    let (sender, milestones) = channel();
    thread::scope(|scope| {
        let (rendezvous, run_dir, sender) = (&rendezvous, &run_dir, &sender);
        for agent in 1..agents {
            scope.spawn(move || {
                follow(agent, &rendezvous.connect(run_dir, TIMEOUT).unwrap(), sender)
            });
        }
        let milliseconds_for_all = |since: Instant| {
            for _ in 1..agents {
                milestones.recv_timeout(TIMEOUT).unwrap();
            }
            1e3 * since.elapsed().as_secs_f64()
        };
        let start_up = milliseconds_for_all(start);
        thread::sleep(Duration::from_secs(3));
        let peak = peak_mib(leader.id());
        let notice = Instant::now();
        kill(Pid::from_raw(leader.id() as i32), Signal::SIGUSR1).unwrap();
        println!("{start_up} {} {peak}", milliseconds_for_all(notice));
    });
    assert_eq!(leader.wait().unwrap().code(), Some(75));
}
