"""Counting a machine's GPUs outside a job, in a mount namespace with a /dev of its own."""

import json
import subprocess

import pytest

FOUR_FILES = "nvidiactl nvidia0 nvidia1 nvidia2 nvidia3"


@pytest.fixture
def plan(machine):
    def plan(files, line="plan --json", **env):
        script = f'mount -t tmpfs none /dev; (cd /dev; touch null {files}); exec "$0" {line}'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, machine.ddpl]
        done = subprocess.run(command, env=machine.env | env, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in line else done.stderr

    return plan


@pytest.mark.parametrize(
    ("files", "devices"),
    [(FOUR_FILES, ["0", "1"]), ("dxg", ["0", "1", "2"])],
    ids=["files that cannot be opened", "no file for a GPU"],
)
def test_cuda_counts_the_gpus(plan, files, devices):
    found = plan(files, STANDIN_DEVICES=",".join(devices))
    assert (found["visible_devices"], found["local_workers"]) == (devices, len(devices))
    assert found["sources"]["devices"] == "the CUDA driver"


def test_files_of_which_cuda_can_use_none_get_a_warning(plan):
    assert plan(FOUR_FILES, STANDIN_FAULT="no-device")["visible_devices"] == []
    assert "CUDA finds no GPU" in plan(FOUR_FILES, "run true", STANDIN_FAULT="no-device")


def test_the_files_count_if_the_drivers_library_is_missing(plan):
    found = plan(FOUR_FILES, LD_LIBRARY_PATH="")
    assert (found["local_workers"], found["sources"]["devices"]) == (4, "/dev/nvidia*")
