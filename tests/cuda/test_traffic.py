"""What a step launches and moves, as benches/gpu_traffic.py counts it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "benches/gpu_traffic.py"


def count(ddpl, *options):
    table = subprocess.check_output([sys.executable, BENCH, "--ddpl", ddpl, *options], text=True, timeout=900)
    rows = re.findall(r"\| (.+) \| (\d+) \| ([\d,.]+) \|", table)
    return {name: (int(launches), float(size.replace(",", ""))) for name, launches, size in rows}


def test_a_step_of_resnet_18_keeps_to_its_budget(ddpl):
    counted = count(ddpl)
    launches, megabytes = counted["A step"]
    assert launches <= 170
    assert megabytes <= 6500
    # The counter's own check: 512 images of 96x96 are read as 3 bytes a pixel, and written as 8 bf16 values.
    assert counted["gather"] == (1, round(512 * 96 * 96 * (3 + 16) / 1e6, 1))


def test_sums_in_bf16_halve_what_nccl_moves(ddpl):
    wide, narrow = (
        count(ddpl, "--gpus=2", "--batch=2", f"--set=train.all_reduce_precision={precision}")["NCCL"]
        for precision in ["f32", "bf16"]
    )
    assert narrow == (wide[0], pytest.approx(wide[1] / 2, abs=0.2))
