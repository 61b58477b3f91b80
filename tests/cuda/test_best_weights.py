"""The best weights are written while training goes on."""

import signal
import subprocess
import time

import pytest

# A worker cannot sync a file at the top of its run directory until the file `go` exists.
SLOW_DISK = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", file);
    readlink(link, path, sizeof path - 1);
    while (getenv("RANK") && strstr(path, "/run/.ddpl-partial") && access("go", F_OK)) usleep(1000);
    return syscall(SYS_fsync, file);
}
"""


@pytest.mark.parametrize("gpus", [0, 1])
def test_steps_pass_a_slow_write_and_a_checkpoint_does_not(machine, gpus):
    library, run = machine.home / "slow.so", machine.home / "run"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SLOW_DISK.encode(), check=True
    )
    process = machine.start_training("run", "steps=100000 log_every=1", gpus=gpus, LD_PRELOAD=library)
    # The first epoch ends at step 13.
    machine.wait_for_steps("run", 20)
    process.send_signal(signal.SIGINT)
    time.sleep(1)
    assert not list(run.rglob("*.safetensors"))
    (machine.home / "go").touch()
    machine.finish(process, 130)
    assert (run / "best.safetensors").exists()
    assert len(list(run.glob("checkpoints/*.safetensors"))) == 1
