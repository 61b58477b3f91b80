"""Scripts and command lines that were written for torchrun."""

import json
import os
import re
import subprocess
import sys

import pytest
from torch.distributed.run import get_args_parser

REFUSED = {"logs_specs", "duplicate_stdout_filters", "duplicate_stderr_filters", "print_completion"}
VALUES = {"rdzv_endpoint": "localhost:0", "master_port": "29500", "log_dir": "logs", "node_rank": "0"}


def test_a_script_finds_its_peers_and_keeps_its_arguments(desk):
    desk.write("""
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(total.item(), sys.argv[1:])
        dist.barrier()
        os._exit(0)  # Gloo's threads can abort the interpreter while it shuts down
    """)
    arguments = ["--lead", "a b", "-m", "--", "--nnodes=9", ""]
    output = desk.finish(desk.spawn(desk.ddpl, "run", "--nproc-per-node=3", "-m", "main", *arguments))
    assert {f"[{rank}] 6 {arguments}" for rank in range(3)} <= set(output.splitlines())


def test_every_flag_is_taken_or_refused_with_a_reason(desk):
    desk.write("", "true.py")
    actions = [
        action for action in get_args_parser()._actions if action.option_strings and action.dest != "help"
    ]
    assert len(actions) > 25
    for action in actions:
        value = [] if action.nargs == 0 else [VALUES.get(action.dest) or next(iter(action.choices or "1"))]
        program = "true.py" if action.dest == "run_path" else "true"
        for flag in action.option_strings:
            code = 2 if action.dest in REFUSED else 0
            output = desk.finish(desk.spawn(desk.ddpl, "run", flag, *value, program), code)
            assert ("ddpl does not take" in output) == (action.dest in REFUSED), flag


@pytest.mark.parametrize("command", ["run", "launch"])
def test_workers_see_what_they_would_under_the_real_one(desk, command):
    desk.write("""
        import json, os, sys
        json.dump([sys.argv[1:], dict(os.environ)], open(f"{os.environ['WHO']}-{os.environ['RANK']}", "w"))
    """)
    line = "--nproc_per_node=2 --nnodes 1 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --rdzv_id=7"
    line = f"{line} --local_addr 127.0.0.1 --role=r main.py --role -x".split()
    desk.finish(desk.spawn(sys.executable, "-m", f"torch.distributed.{command}", *line, WHO="theirs"))
    desk.finish(desk.spawn(desk.ddpl, command, *line, WHO="ours"))
    (argv, env), (own_argv, own_env) = (
        json.loads((desk.home / f"{who}-1").read_text()) for who in ["theirs", "ours"]
    )
    assert own_argv == argv
    names = {
        name for name in env.keys() - desk.env.keys() if re.search("RANK|SIZE|MASTER|ROLE|_ID|RESTART", name)
    }
    assert len(names) > 12
    assert {name for name in names if own_env[name] != env[name]} <= {"MASTER_PORT"}


def test_a_recorded_error_is_the_report(desk):
    desk.write("""
        import atexit, sys
        from torch.distributed.elastic.multiprocessing.errors import record

        atexit.register(print, "noise\\n" * 50, file=sys.stderr)

        @record
        def main():
            raise ValueError("the real cause")
        main()
    """)
    report = desk.run(code=1).split("error: rank 0")[1]
    assert "the error that it recorded:" in report
    assert report.endswith("| ValueError: the real cause\n")


def read_until(descriptor, wanted):
    seen = b""
    while wanted not in seen:
        chunk = os.read(descriptor, 4096)
        assert chunk, seen
        seen += chunk
    return seen


@pytest.fixture
def terminal(desk):
    """Starts main.py on a terminal, and gives the user's side of it."""
    user, program = os.openpty()

    def start(workers):
        command = ["timeout", "60", desk.ddpl, "run", f"--nproc-per-node={workers}", "main.py"]
        env = desk.env | {"TERM": "xterm"}
        desk.processes.append(
            subprocess.Popen(command, cwd=desk.home, env=env, stdin=program, stdout=program, stderr=program)
        )
        os.close(program)
        return user

    yield start
    os.close(user)


def test_pdb_works_on_a_single_worker(desk, terminal):
    desk.write("answer = 6\nbreakpoint()\nprint('then', answer)")
    user = terminal(1)
    read_until(user, b"(Pdb) ")
    os.write(user, b"answer *= 7\n")
    read_until(user, b"(Pdb) ")
    os.write(user, b"continue\n")
    read_until(user, b"then 42")
    assert desk.processes[0].wait(60) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_tqdm_moves_while_the_loop_runs(desk, terminal, workers):
    desk.write("""
        import os, time, tqdm
        with tqdm.tqdm(total=4, mininterval=0, disable=os.environ["RANK"] != "0") as bar:
            bar.update(2)
            while not os.path.exists("go"):
                time.sleep(0.05)
                bar.refresh()
            bar.update(2)
    """)
    user = terminal(workers)
    assert b"\n" not in read_until(user, b"2/4")
    desk.write("", "go")
    read_until(user, b"4/4")
    assert desk.processes[0].wait(60) == 0
