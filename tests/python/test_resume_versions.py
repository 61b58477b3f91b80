"""What has differed between versions of PyTorch and Python. CI runs it on old ones too."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ddpl import load_weights

ROOT = Path(__file__).resolve().parents[2]


def test_the_example_resumes_to_the_same_bits_and_ends_cleanly(desk):
    line = f"--allow-changes {ROOT}/examples/ddp.py --epochs="
    desk.run(f"{line}2", workers=2)
    unbroken = load_weights((desk.home / "run").rename(desk.home / "unbroken"))
    assert "Traceback" not in desk.run(f"{line}1", workers=2) + desk.run(f"{line}2", workers=2)
    torch.testing.assert_close(load_weights(desk.home / "run"), unbroken, rtol=0, atol=0)


def test_sharded_tensors_in_uneven_parts(desk):
    # By hand, since older versions have no FSDP2 for CPUs.
    desk.write("""
        import os, ddpl, torch, torch.distributed as dist
        from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor
        dist.init_process_group("gloo")
        weight = distribute_tensor(torch.ones(3, 1), DeviceMesh("cpu", [0, 1]), [Shard(0)])
        model = torch.nn.ParameterList([torch.nn.Parameter(weight)])
        for _ in ddpl.resume(model=model).steps(int(os.environ["STEPS"])):
            model[0].detach().mul_(2)
        dist.destroy_process_group()
    """)
    desk.run(workers=2, STEPS="1"), desk.run(workers=2, STEPS="3")
    assert load_weights(desk.home / "run")["0"].tolist() == [[8]] * 3


@pytest.mark.parametrize(
    ("pretence", "sentence"),
    [
        ("import sys; sys.hexversion = 0x03080000", "ddpl needs Python 3.9 or later"),
        ("import torch; torch.__version__ = '1.13.1'", "ddpl.resume needs PyTorch 2.1 or later"),
    ],
)
def test_what_is_too_old_gets_one_sentence(pretence, sentence):
    program = f"{pretence}; import ddpl; ddpl.resume()"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "python", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.partition(",")[0], done.stderr.count("\n")) == (1, sentence, 1)
