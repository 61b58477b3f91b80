"""Binding workers to CPUs, in a mount namespace where /proc, /sys and /dev tell of GPUs. Needs root."""

import os

import pytest

FIRST, SECOND = sorted(os.sched_getaffinity(0))[:2]
# In the order of the bus the GPUs are near the second CPU, near nothing, and near the first.
# The middle one has no device file, as when a cgroup hides it.
MACHINE = f"""
    mount -t tmpfs none /proc/driver
    mount -t tmpfs none /sys/bus/pci/devices
    mount -t tmpfs none /sys/devices/system/cpu
    mount -t tmpfs none /dev
    mknod /dev/null c 1 3
    touch /dev/nvidia5 /dev/nvidia3
    gpu() {{
        d=/proc/driver/nvidia/gpus/$1
        mkdir -p $d /sys/bus/pci/devices/$1
        printf 'GPU UUID: \\t GPU-%s\\nDevice Minor: \\t %s\\n' $2$2$2 $2 > $d/information
        echo $3 > /sys/bus/pci/devices/$1/local_cpulist
    }}
    gpu 0000:1a:00.0 5 {SECOND},900-999
    gpu 0000:3b:00.0 4 1000
    gpu 0000:d8:00.0 3 {FIRST}-{FIRST}
    exec taskset -c {FIRST},{SECOND} "$@"
"""


@pytest.mark.parametrize(
    ("devices", "flags", "expected"),
    [
        ("0,1", [], [[SECOND], [FIRST]]),
        ("GPU-33,GPU-555", [], [[FIRST], [SECOND]]),
        ("1", [], [[FIRST]]),
        ("1", ["--no-cpu-bind"], [[FIRST, SECOND]]),
        ("MIG-1", [], [[FIRST, SECOND]]),
    ],
)
def test_a_worker_runs_near_its_gpu(desk, devices, flags, expected):
    desk.write("import os; print(sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])")
    del desk.env["OMP_NUM_THREADS"]
    command = ["unshare", "--mount", "sh", "-ec", MACHINE, "sh", desk.ddpl, "run", *flags, "main.py"]
    output = desk.finish(desk.spawn(*command, CUDA_VISIBLE_DEVICES=devices))
    assert sorted(output.splitlines()) == [
        f"[{rank}] {cpus} {len(cpus)}" for rank, cpus in enumerate(expected)
    ]
