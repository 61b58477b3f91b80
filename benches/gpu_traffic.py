"""Counts the launches of one training step on a GPU, and the bytes that they move. Needs no GPU.

The stand-ins for NVIDIA's libraries do the counting. A kernel is charged once for each 32 bytes that it
reads, and once for each that it writes. A library call is charged for its operands.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import DDPL, HERE

SIDES = {"resnet18": 96, "resnet20": 32, "resnet9": 32}
TIMEOUT_S = 1800


def launches_of_a_step(ddpl: Path, gpus: int, settings: list[str]) -> list[tuple[str, int]]:
    """The name and the bytes of each of rank 0's."""
    wheels = Path(sysconfig.get_path("purelib"), "nvidia")
    standins = subprocess.check_output([HERE.parent / "tests/cuda/standins/build", wheels], text=True)
    env = {
        "PATH": os.environ["PATH"],
        "LD_LIBRARY_PATH": standins.strip(),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "NCCL_SOCKET_IFNAME": "lo",
        "STANDIN_COUNT": "1",
        "STANDIN_MEMORY_MIB": "16384",
    }
    with tempfile.TemporaryDirectory() as run_dir:
        command = [str(ddpl), "train", str(HERE / "resnet.toml"), f"--run-dir={run_dir}", "--max-restarts=0"]
        command += [f"--set={it}" for it in ["train.device=cuda", "train.steps=1", *settings]]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    if done.returncode != 0:
        sys.exit(done.stderr)
    found = re.findall(r"^(?:\[0\] )?launch: (\w+) (\d+)$", done.stderr, re.MULTILINE)
    names = [name for name, _ in found]
    return [(name, int(size)) for name, size in found[names.index("gather") : names.index("sgd") + 1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddpl", type=Path, default=DDPL)
    parser.add_argument("--preset", choices=SIDES, default="resnet18")
    parser.add_argument("--batch", type=int, default=512, help="for each GPU")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    side, batch = SIDES[arguments.preset], arguments.batch * arguments.gpus
    settings = [f"model.preset={arguments.preset}", f"data.shape={[3, side, side]}", "train.precision=bf16"]
    settings += [f"train.batch_size={batch}", f"data.train_samples={batch}", *arguments.set]

    sizes = defaultdict(list)
    for name, size in launches_of_a_step(arguments.ddpl, arguments.gpus, settings):
        sizes[name].append(size)
        sizes["A step"].append(size)
    print("| Work | Launches | MB |\n|---|---|---|")
    for name, each in sorted(sizes.items(), key=lambda item: -sum(item[1])):
        print(f"| {name} | {len(each)} | {sum(each) / 1e6:,.1f} |")


if __name__ == "__main__":
    main()
