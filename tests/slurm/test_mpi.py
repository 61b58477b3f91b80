"""The real mpirun of Open MPI and of MPICH, on one host and inside an allocation."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
OPEN_MPI = "mpirun.openmpi --oversubscribe --bind-to none"
MPICH = "mpirun.mpich"
# Over UCX's TCP, MPICH often hangs in MPI_Finalize, with or without ddpl.
UCX = "UCX_TLS=sysv,self"
TRAIN = "ddpl train train.toml"
SUMS = [f"[{rank}] rank {rank} has 6" for rank in range(4)]
JULIA = """
include("channel.jl")
const MPI, WORLD, INT, SUM = "libmpich.so.12", 0x44000000, 0x4c000405, 0x58000003
@ccall MPI.MPI_Init(C_NULL::Ptr{Cvoid}, C_NULL::Ptr{Cvoid})::Cint
atexit(() -> @ccall MPI.MPI_Finalize()::Cint)
for step in 1:1000000
    total = Ref{Cint}(0)
    @ccall MPI.MPI_Allreduce(1::Ref{Cint}, total::Ref{Cint}, 1::Cint,
                             INT::Cuint, SUM::Cuint, WORLD::Cuint)::Cint
    step == 1 && println("training")
    sleep(0.01)
    if checkpoint_due(step)
        println("saved $step with $(total[])")
        checkpoint_done(step)
    end
end
"""


def weights(lab, run):
    return (lab.home / run / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("mpirun", "uneven"),
    [(OPEN_MPI, "-H gpu01:1,gpu02:3"), (MPICH, "-hosts gpu01:1,gpu02:3")],
    ids=["Open MPI", "MPICH"],
)
def test_the_trainer_runs_under_mpirun(lab, unbroken, mpirun, uneven):
    lab.shell(f"{mpirun} -n 4 {TRAIN} --run-dir login")
    assert weights(lab, "login") == unbroken

    # Without GPUs each task has one worker; with them, each GPU has.
    for run, allocation, tasks in [
        ("uneven", "--ntasks-per-node=3", f"-n 4 {uneven}"),
        ("gpus", "--gres=gpu:2", "-n 2"),
    ]:
        job = lab.submit(f"-N2 {allocation}", f"{mpirun} {tasks} {TRAIN} --run-dir {run}")
        assert lab.wait_for_end(job) == "COMPLETED"
        assert "starting 4 worker(s) on 2 node(s)" in lab.output(job)
        assert weights(lab, run) == unbroken
        assert not [*lab.home.glob(f"{run}/keys/*")]


def test_a_job_under_mpirun_outlives_its_time_limit(lab, unbroken):
    lab.control("throttle", "8mbit")
    job = lab.submit("-N2 --ntasks-per-node=2 --qos=short", f"{OPEN_MPI} {TRAIN}")
    lab.finish_requeued(job, 1000)
    assert weights(lab, "ddpl-runs/train") == unbroken


def test_ranks_that_alternate_between_nodes_are_refused(lab):
    job = lab.submit("-N2 --ntasks-per-node=2", f"{OPEN_MPI} --map-by node {TRAIN}")
    assert lab.wait_for_end(job) == "FAILED"
    assert "do not have consecutive ranks" in lab.output(job)


@pytest.mark.parametrize(
    ("kind", "launcher"), [("openmpi", OPEN_MPI), ("mpich", MPICH), ("mpich", "srun --mpi=pmi2")]
)
def test_an_mpi_program_keeps_its_own_world(lab, kind, launcher):
    subprocess.run([f"mpicc.{kind}", HERE / "all_reduce.c", "-o", lab.home / "sum"], check=True)
    job = lab.submit("-N2 --ntasks-per-node=2", f"{UCX} {launcher} ddpl run ./sum")
    assert lab.wait_for_end(job) == "COMPLETED"
    assert sorted(line for line in lab.output(job).splitlines() if " has " in line and line[0] == "[") == SUMS


@pytest.mark.slow
@pytest.mark.parametrize("user", ["root"])
def test_julia_speaks_the_channel_beside_its_own_all_reduce(lab):
    julia = shutil.which("julia")
    assert julia, "put julia on the PATH"
    shutil.copy(HERE.parents[1] / "examples/channel.jl", lab.home)
    (lab.home / "main.jl").write_text(JULIA)
    job = lab.submit("-N2", f"{UCX} srun --mpi=pmi2 ddpl run --requeue never {julia} main.jl")
    lab.wait_for_output(job, "[1] training")
    lab.shell(f"scancel --signal=USR1 {job}")
    lab.wait_for_end(job)
    [save] = lab.events("saved", f"{job}.0")
    assert all(f"[{rank}] saved {save['step']} with 2" in lab.output(job) for rank in range(2))
