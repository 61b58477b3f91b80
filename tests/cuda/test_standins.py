"""Each check of the stand-ins fires on a planted bug."""

import signal
import subprocess

import pytest

BUGS = {
    "kernel-overrun": "out of bounds in the kernel reverse",
    "product-overrun": "an access is out of bounds",
    "misaligned": "a misaligned pointer",
    "extra-argument": "too many arguments",
    "host-pointer": "in no live device allocation",
    "use-after-free": "in no live device allocation",
    "no-context": "no current context",
    "early-reuse": "the host changed a buffer while it was being copied",
    "missing-event": "a race: no event orders cublasGemmEx after",
    "race-in-graph": "a race: no event orders reverse after reverse",
    "allocation-in-capture": "cuMemAlloc is illegal during capture",
    "wait-in-capture": "cuStreamSynchronize is illegal during capture",
    "unjoined-capture": "work that was not joined",
    "captured-event": "last recorded in a capture",
    "other-order": "ranks differ in the order or the size",
    "other-size": "ranks differ in the order or the size",
}


@pytest.fixture
def misuse(standins, tmp_path):
    env = {"PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "0,1", "NCCL_SOCKET_IFNAME": "lo"}
    options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 100}
    return lambda bug: subprocess.run([standins / "misuse", bug], check=False, **options)


def test_a_correct_program_gets_its_result(misuse):
    # Twice the first entry of the square of the 4x4 matrix of 15, 14, ... 0.
    assert float(misuse("none").stdout) == 2 * (15 * 15 + 11 * 14 + 7 * 13 + 3 * 12)


def test_memory_that_nothing_wrote_is_poisoned(misuse):
    assert "nan" in misuse("unwritten").stdout


def test_the_host_cannot_read_device_memory(misuse):
    assert misuse("host-reads-device").returncode == -signal.SIGSEGV


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(misuse, bug):
    done = misuse(bug)
    assert done.returncode == -signal.SIGABRT
    assert BUGS[bug] in done.stderr


def test_ddpl_would_be_caught_without_its_events(machine):
    assert "stand-in: a race" in machine.train("run", code=1, fault="lost-event")
