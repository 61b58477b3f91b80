"""A user's own PyTorch script under `ddpl run`."""

import os
import subprocess
import sys

SCRIPT = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(total.item(), sys.argv[1:])
dist.barrier()
os._exit(0)  # Gloo's threads can abort the interpreter while it shuts down
"""


def test_a_script_finds_its_peers_and_keeps_its_arguments(ddpl, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    env = os.environ | {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    for program in [["train.py"], ["-m", "train"]]:
        command = [ddpl, "run", "--nproc-per-node=3", *program, "--lead", "a b", "-m"]
        output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=120)
        assert {f"[{rank}] 6 ['--lead', 'a b', '-m']" for rank in range(3)} <= set(output.splitlines())
