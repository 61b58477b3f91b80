"""Times `ddpl export` of a sharded model, beside `cp` of as many bytes. Usage: export.py [GIGABYTES]"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import DDPL, Row, build, print_ratios

SHARDS, SIDE = 4, 4096
SCRIPT = f"""
import sys, ddpl, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
count, axis, mesh = int(sys.argv[1]), int(sys.argv[2]), init_device_mesh("cpu", ({SHARDS},))
shape = [{SIDE} // ({SHARDS} if it == axis else 1) for it in range(2)]
parts = [torch.rand(shape) for _ in range(count)]
model = torch.nn.ParameterList(DTensor.from_local(it, mesh, [Shard(axis)]) for it in parts)
for _ in ddpl.resume(model=model).steps(1):
    pass
dist.destroy_process_group()
"""


def seconds(peaks: list[int], out: Path, *command: str | Path) -> float:
    """Both sides read from the page cache, and start with nothing waiting for the disk."""
    for path in out.parent.rglob("*.safetensors"):
        subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen([*command, out], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    took = time.perf_counter() - start
    assert status == 0, command
    peaks.append(usage.ru_maxrss)
    out.unlink()
    return took


def main(gigabytes: float) -> None:
    build()
    for axis, name in enumerate(["rows", "columns"]):
        with tempfile.TemporaryDirectory(dir=".") as directory:
            home, peaks = Path(directory), list[int]()
            script, run, whole, out = (home / it for it in ["save.py", "run", "whole.safetensors", "out"])
            script.write_text(SCRIPT)
            options = ["--direct-saves", f"--nproc-per-node={SHARDS}", f"--run-dir={run}"]
            count = round(gigabytes * 1e9 / (4 * SIDE**2))
            env = os.environ | {"PYTHON_EXEC": sys.executable}
            subprocess.run([DDPL, "run", *options, script, str(count), str(axis)], env=env, check=True)
            subprocess.run([DDPL, "export", run, whole], check=True)
            ours = partial(seconds, peaks, out, DDPL, "export", run)
            theirs = partial(seconds, [], out, "cp", "--reflink=never", whole)
            row: Row = (f"{gigabytes:g} GB in {SHARDS} shards by {name}; cp", "s", False, ours, theirs)
            print_ratios([row], rounds=5)
            print(f"ddpl's peak memory: {max(peaks) / 1024:.0f} MiB")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 4)
