"""benches/gpu.py at a tiny size on the stand-ins, so that no time on hardware goes to a typo."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "benches/gpu.py"
# With how many checks each has at this size.
PARTS = {
    "doctor": 1,
    "script": 6,
    "speed": 4,
    "resume": 5,
    "ranks": 6,
    "compile": 2,
    "accuracy": 5,
    "recipe": 1,
    "more-speed": 5,
    "sanitizer": 3,
}
# It only looks at the command: the doctor has run in the first part.
SANITIZER = """#!/bin/sh
case "$*" in *" --kernel-name kne=normalise "*" doctor "*) echo "ERROR SUMMARY: 0 errors";; *) exit 1;; esac
"""


@pytest.fixture
def start(machine):
    def start(*options, **env):
        sanitizer = machine.home / "bin/compute-sanitizer"
        sanitizer.parent.mkdir()
        sanitizer.write_text(SANITIZER)
        sanitizer.chmod(0o755)
        # Beside other tests, more threads would only spin.
        env |= {"OMP_NUM_THREADS": "1"}
        env = machine.env | {"CUDA_VISIBLE_DEVICES": "0", "CUDA_HOME": machine.home} | env
        command = [sys.executable, BENCH, "--tiny", "--ddpl", machine.ddpl, *options]
        machine.processes.append(subprocess.Popen(command, env=env, cwd=machine.home))
        return machine.processes[-1]

    return start


def results(machine):
    path = machine.home / "gpu-results.txt"
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize(
    "part", [pytest.param(it, marks=[pytest.mark.slow] * (it in ["more-speed", "compile"])) for it in PARTS]
)
def test_each_part_runs(machine, start, part):
    # The doctor takes half as long on a GPU with two precisions.
    capability = "75" if part in ["doctor", "ranks"] else "90"
    assert start("--only", part, "--seconds=800", STANDIN_CAPABILITY=capability).wait(900) == 0
    assert len(re.findall(r"^ok  ", results(machine), re.MULTILINE)) == PARTS[part]
    assert "not run" not in results(machine)


def test_every_part_is_tested_and_ends_within_8_minutes():
    program = "import gpu; print({name: it[0] for name, it in gpu.parts(gpu.Bench(*[None] * 4)).items()})"
    seconds = json.loads(
        subprocess.check_output([sys.executable, "-c", program], cwd=BENCH.parent, text=True).replace(
            "'", '"'
        )
    )
    assert list(seconds) == list(PARTS)
    assert max(seconds.values()) < 8 * 60


def test_a_hang_costs_only_its_own_part_and_earlier_results_are_on_disk(machine, start):
    bench = start(
        "--only", "sanitizer", "recipe", "sanitizer", "--seconds=10", STANDIN_FAULT="unreachable-peer"
    )
    deadline = time.monotonic() + 100
    while "== recipe" not in results(machine):
        assert time.monotonic() < deadline, "waited 100 s for the first part"
        time.sleep(0.01)
    assert bench.poll() is None
    assert bench.wait(100) == 1
    assert re.search(
        r"ok +racecheck.*FAILED +ResNet-20.*met its deadline.*ok +racecheck", results(machine), re.DOTALL
    )
