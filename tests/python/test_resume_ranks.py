"""`ddpl.resume` on several ranks, with real signals."""

import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from ddpl import load_weights

STEPS = 24
SCRIPT = """
    import os, signal, sys, time, ddpl, numpy, torch, torch.distributed as dist
    from pathlib import Path
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    class Data:
        def __len__(self):
            return 32 * int(os.environ.get("SAMPLES_FOR", ranks))
        def __getitem__(self, index):
            return index, torch.randn(16) + numpy.random.rand()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 700), nn.BatchNorm1d(700), nn.Dropout(), nn.Linear(700, 501))
    net.append(nn.Linear(501, 3))
    WRAP
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = DataLoader(Data(), 4, sampler=DistributedSampler(Data()), num_workers=rank == 0)
    run = ddpl.resume(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.epochs(3):
        for indices, inputs in run.batches(loader):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            with open(ddpl.run_dir() / f"seen-{epoch}", "a") as seen:
                seen.write("".join(f"{index} " for index in indices.tolist()))
            if rank == ranks - 1 and run.step >= int(os.environ.get("STOP", 99)):
                del os.environ["STOP"]
                agent = int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
                os.kill(*((os.getpid(), 9) if "KILL" in os.environ else (agent, signal.SIGUSR1)))
                time.sleep(0.2)
        scheduler.step()
    torch.save(net[1].running_mean, ddpl.run_dir() / f"buffer-{rank}")
    dist.destroy_process_group()
"""
DDP = SCRIPT.replace("WRAP", "model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01)")
FSDP = SCRIPT.replace(
    "WRAP",
    "from torch.distributed.fsdp import fully_shard; mesh = dist.init_device_mesh('cpu', [ranks]); "
    "fully_shard(net[3], mesh=mesh); model = fully_shard(net, mesh=mesh)",
)


def results(directory):
    return load_weights(directory), [torch.load(path) for path in sorted(directory.glob("buffer-*"))]


def run_unbroken(desk, source, ranks):
    desk.write(source)
    desk.run(workers=ranks)
    return results((desk.home / "run").rename(desk.home / "unbroken"))


@pytest.mark.parametrize(
    ("source", "ranks"),
    [*(pytest.param(DDP, ranks, marks=pytest.mark.slow) for ranks in (1, 2)), (DDP, 3), (FSDP, 2)],
    ids=["1", "2", "3", "FSDP2"],
)
def test_random_stops_change_no_bit(desk, source, ranks):
    unbroken = run_unbroken(desk, source, ranks)
    for stop in sorted(random.Random(ranks).sample(range(0, STEPS - 4, 2), 2)):
        desk.run(workers=ranks, code=75, STOP=str(stop))
    desk.run(workers=ranks)
    torch.testing.assert_close(results(desk.home / "run"), unbroken, rtol=0, atol=0)
    assert sum(end["steps"]["count"] for end in desk.events("run_ended")) == STEPS
    assert unbroken[0]["3.weight"].shape == (501, 700)
    # What all ranks have, or what is cut in two, is written once.
    sizes = [path.stat().st_size for path in desk.home.glob(f"run/checkpoints/step-{STEPS}/rank-*")]
    assert len(sizes) == ranks
    assert sum(sizes) < 1.1 * 3 * 4 * sum(tensor.numel() for tensor in unbroken[0].values())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "count"), [(1, 140), (2, 30), (3, 30)])
def test_200_stops_and_kills_change_no_bit(desk, ranks, count):
    unbroken, chance, stops = run_unbroken(desk, DDP, ranks), random.Random(ranks), 0
    while stops < count:
        for stop in sorted(chance.choices(range(STEPS), k=10)):
            kill = {"KILL": "1"} if chance.random() < 0.5 else {}
            process = desk.start("--checkpoint-every=50ms main.py", ranks, STOP=str(stop), **kill)
            output = process.communicate(timeout=200)[0]
            # Stops that follow one another closely may carry the run to its end.
            assert process.returncode in [0, 1 if kill else 75], output
            assert "Traceback" not in output or kill, output
            stops += process.returncode != 0
        desk.run("--checkpoint-every=50ms main.py", workers=ranks)
        torch.testing.assert_close(results(desk.home / "run"), unbroken, rtol=0, atol=0)
        shutil.rmtree(desk.home / "run")


@pytest.mark.parametrize(("source", "before", "after"), [(DDP, 1, 2), (FSDP, 3, 2)], ids=["DDP", "FSDP2"])
def test_another_number_of_ranks_goes_on_from_the_same_sample(desk, source, before, after):
    # The optimiser rests after the resume, so the weights show what was loaded.
    desk.write(
        source.replace(
            "optimizer.step()", f"optimizer.param_groups[0]['lr'] *= ranks == {before}; optimizer.step()"
        )
    )
    desk.run(workers=before, code=75, STOP="2", SAMPLES_FOR="3")
    saved = [load_weights(desk.home / "run", name) for name in ["model", "optimizer"]]
    assert desk.run(workers=after, SAMPLES_FOR="3").count("but not to the same bits") == 1
    assert sorted(map(int, (desk.home / "run/seen-0").read_text().split())) == [*range(96)]
    assert torch.equal(load_weights(desk.home / "run")["3.weight"], saved[0]["3.weight"])
    assert saved[1]["state"][0]["exp_avg"].shape == (700, 16)


WITH_LOCAL_STATE = {
    "ZeRO": DDP.replace(
        "torch.optim.AdamW(model.parameters())",
        "importlib.import_module('torch.distributed.optim')"
        ".ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.001)",
    ).replace("import os,", "import importlib, os,"),
    "FSDP1": SCRIPT.replace(
        "WRAP",
        "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP; cpu = torch.device('cpu'); "
        "net[3] = FSDP(net[3], device_id=cpu); model = FSDP(net, device_id=cpu)",
    ).replace("scheduler.step()", "scheduler.step(); model.eval(); model(inputs); model.train()"),
}


@pytest.mark.parametrize("kind", WITH_LOCAL_STATE)
def test_state_in_parts_resumes_on_the_same_ranks_and_refuses_others(desk, kind):
    desk.write(WITH_LOCAL_STATE[kind].replace("net[1].running_mean", "model(inputs * 0).detach()"))
    desk.run(workers=2)
    (desk.home / "run").rename(desk.home / "unbroken")
    desk.run(workers=2, code=75, STOP="10")
    assert "is in 2 parts, and needs as many ranks" in desk.run(code=1)
    desk.run(workers=2)
    assert torch.equal(*(torch.load(desk.home / it / "buffer-1") for it in ["run", "unbroken"]))


def test_ranks_with_uneven_epochs_inside_a_join(desk):
    source = DDP.replace("return 32 *", "return (32 - 12 * rank) *").replace(
        "sampler=DistributedSampler(Data())", "shuffle=True"
    )
    source = source.replace(
        "for indices, inputs in run.batches(loader):", "for indices, inputs in joined(run.batches(loader)):"
    )
    joined = "def joined(batches):\n        with model.join():\n            yield from batches\n    run = "
    source = source.replace("run = ", joined).replace("nn.BatchNorm1d(700)", "nn.Identity()")
    unbroken = run_unbroken(desk, source.replace("net[1].running_mean", "run.step"), 2)
    assert unbroken[1] == [48, 48]
    # In the part that both have, and at the shorter one's end.
    for stop in ["3", "25"]:
        desk.run(workers=2, code=75, STOP=stop)
    desk.run(workers=2)
    torch.testing.assert_close(results(desk.home / "run"), unbroken, rtol=0, atol=0)


def test_a_rank_that_comes_back_draws_new_numbers(desk):
    desk.write("""
        import sys, ddpl, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        own = torch.Generator().manual_seed(dist.get_rank())
        torch.manual_seed(dist.get_rank() + 2)
        for _ in ddpl.resume().steps(int(sys.argv[1])):
            print("drew", torch.rand(()).item(), "drew", torch.rand((), generator=own).item())
    """)
    legs = [(2, 2), (1, 3), (2, 5)]
    output = "".join(desk.run(f"--allow-changes main.py {steps}", workers=ranks) for ranks, steps in legs)
    assert len(set(re.findall(r"drew (\S+)", output))) == 2 * (4 + 1 + 4)
    assert "the global batch is 0.5 times what it was" in output


def test_the_same_script_runs_under_torchrun(desk):
    unbroken = run_unbroken(desk, DDP, 2)
    desk.write(
        DDP.replace(
            "    run = ", "    import ddpl._resume.schedule as timer; timer.SAVE_EVERY_S = 0\n    run = "
        )
    )
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "main.py",
    ]
    env = {"PYTHONPATH": str(Path(__file__).parents[2] / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    desk.finish(desk.spawn(*torchrun, STOP="10", KILL="1", **env), 1)
    assert re.search("resuming after step 10", desk.finish(desk.spawn(*torchrun, **env)))
    torch.testing.assert_close(results(desk.home / "ddpl-runs/main"), unbroken, rtol=0, atol=0)


def test_accelerate_needs_no_more_than_the_loops(desk):
    source = DDP.replace("model = nn.parallel", "from accelerate import Accelerator; model = net #")
    source = source.replace("sampler=DistributedSampler(Data()), num_workers=rank == 0)", "shuffle=True)")
    prepare = "{0} = Accelerator(cpu=True).prepare({0})".format("model, optimizer, loader, scheduler")
    unbroken = run_unbroken(desk, source.replace("    run = ", f"    {prepare}\n    run = "), 2)
    desk.run(workers=2, code=75, STOP="10")
    desk.run(workers=2)
    torch.testing.assert_close(results(desk.home / "run"), unbroken, rtol=0, atol=0)
    for epoch in range(3):
        assert sorted(map(int, (desk.home / f"run/seen-{epoch}").read_text().split())) == [*range(64)]


def test_a_save_that_fails_on_one_rank_publishes_nothing_and_training_goes_on(desk):
    fail = """import ddpl._resume.tensor_file as file
    write, full = file.Layout.write, open("/dev/full", "wb", 0)
    file.Layout.write = lambda *all: full.write(b"x") if rank and run.step < 24 else write(*all)"""
    desk.write(DDP.replace("    for epoch", f"    {fail}\n    for epoch"))
    assert "rank 1: [Errno 28]" in desk.run("--direct-saves --checkpoint-every=50ms main.py", workers=2)
    assert {path.name.partition(".")[0] for path in desk.home.glob("run/checkpoints/*")} == {"step-24"}


def test_ranks_without_a_process_group_are_told_what_to_do(desk):
    desk.write("import ddpl; ddpl.resume()")
    assert "init_process_group before ddpl.resume" in desk.run(workers=2, code=1)


def test_a_rank_that_never_gets_to_a_save_meets_the_hang_timeout(desk):
    desk.write("""
        import os, time, ddpl
        step = 0
        while not ddpl.checkpoint_due(step := step + 1):
            time.sleep(0.01 if os.environ["RANK"] == "0" else 100)
        ddpl.checkpoint_done(step)
    """)
    output = desk.run("--checkpoint-every=300ms --hang-timeout=2s main.py", workers=2, code=1)
    assert re.search("no progress .* rank 1", output)
