"""Each fault of a script that never calls ddpl gets its finding, and no other."""

import re
import sys
from pathlib import Path

import pytest

TRAIN = Path(__file__).parents[1] / "findings/train.py"
# They time real work, so they need the machine's two cores to themselves.
pytestmark = pytest.mark.slow
# A name, the job's options, the script's flags, the GPUs, and the finding's kind and evidence.
CASES = [
    ("healthy", "-N2", "", "", None, None),
    ("3 times slower", "-N2", "--slower=3 --steps=200", "", "slow_rank", "rank 1 on gpu02 keeps"),
    ("30% slower", "-N2", "--slower=1.3", "", "slow_rank", "rank 1 on gpu02 keeps"),
    ("decoding", "-N2", "--slow-data=decoding --steps=250", "", "data_wait", "num_workers is 0"),
    ("disk", "-N2", "--slow-data=disk --loader-workers=1 --steps=200", "", "data_wait", "file system"),
    ("leak", "-N2 --mem=3G", "--leak=2", "", "memory_growth", "to its limit of 3072 MiB"),
    ("too few CPUs", "-N1 --ntasks=5", "--steps=200", "", "cpus", "ready to run on 2 CPU"),
    ("idle GPU", "-N1 --gres=gpu:2", "--sleeps", "busy idle", "unused_gpu", "run on GPU 1 on gpu01"),
    ("one GPU", "-N1 --gres=gpu:2", "--sleeps", "shared idle", "shared_gpu", "are on GPU 0 on gpu01"),
    ("hot GPU", "-N1 --gres=gpu:2", "--sleeps", "busy hot", "throttled_gpu", "by heat.*GPU 1 on gpu01"),
    ("healthy GPUs", "-N1 --gres=gpu:2", "--sleeps", "busy mig", None, None),
]


@pytest.fixture
def user():
    """This Python may be where only root can read it."""
    return "root"


def test_each_fault_gets_its_finding_and_no_other(lab, nvml):
    found = {}
    for index, (name, options, flags, gpus, kind, evidence) in enumerate(CASES):
        env = f"PYTHON_EXEC={sys.executable} OMP_NUM_THREADS=1 LD_LIBRARY_PATH={nvml} NVML_GPUS='{gpus}'"
        line = f"{env} taskset -c 0,1 ddpl run --run-dir ddpl-runs/{index} {TRAIN} {flags}"
        job = lab.submit(f"--time=30 -w gpu01 {options}", f"srun env {line}")
        assert lab.wait_for_end(job) == "COMPLETED", name
        status = lab.status(index)
        found[name] = [
            (it["kind"], bool(re.search(evidence or "", it["evidence"]))) for it in status["findings"]
        ]
        assert all(it["evidence"] in lab.output(job) for it in status["findings"]), name
        assert status["slow_ranks"] == [1] * (kind == "slow_rank"), name
    assert found == {name: [(kind, True)] if kind else [] for name, *_, kind, _ in CASES}
