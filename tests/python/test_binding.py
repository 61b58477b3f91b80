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
# The same GPUs from AMD. Its driver has the CPU first, and them against the order of the bus.
AMD_MACHINE = MACHINE.replace(
    "exec taskset",
    """mount -t tmpfs none /sys/class
    rm -r /proc/driver/nvidia
    mkdir /dev/dri
    touch /dev/kfd /dev/dri/renderD128 /dev/dri/renderD130
    node() {
        d=/sys/class/kfd/kfd/topology/nodes/$1
        mkdir -p $d
        printf '%s %d\\n' simd_count $2 location_id $3 drm_render_minor $4 unique_id $5 >$d/properties
    }
    node 0 0 0 0 0
    node 1 440 0xd800 130 0x33
    node 2 440 0x3b00 129 0x44
    node 3 440 0x1a01 128 0x55
    exec taskset""",
)


@pytest.mark.parametrize(
    ("devices", "flags", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "0,1"}, [], [[FIRST], [SECOND]]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000000055"}, [], [[SECOND]]),
        ("0,1", [], [[SECOND], [FIRST]]),
        ("GPU-33,GPU-555", [], [[FIRST], [SECOND]]),
        ("1", [], [[FIRST]]),
        ("1", ["--no-cpu-bind"], [[FIRST, SECOND]]),
        ("MIG-1", [], [[FIRST, SECOND]]),
    ],
)
def test_a_worker_runs_near_its_gpu(desk, devices, flags, expected):
    desk.write("import os; print(sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])")
    del desk.env["OMP_NUM_THREADS"], desk.env["CUDA_VISIBLE_DEVICES"]
    is_amd = isinstance(devices, dict)
    machine, env = (AMD_MACHINE, devices) if is_amd else (MACHINE, {"CUDA_VISIBLE_DEVICES": devices})
    command = ["unshare", "--mount", "sh", "-ec", machine, "sh", desk.ddpl, "run", *flags, "main.py"]
    output = desk.finish(desk.spawn(*command, **env))
    assert sorted(output.splitlines()) == [
        f"[{rank}] {cpus} {len(cpus)}" for rank, cpus in enumerate(expected)
    ]
