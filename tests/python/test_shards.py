"""Every rank writes its part of one checkpoint inside `Checkpoints.write`."""

import os

import pytest

SHARDS = """
    import os, sys, time, ddpl
    rank, checkpoints = int(os.environ["RANK"]), ddpl.Checkpoints(suffix="", keep=2)

    def save(step, delay):
        time.sleep(delay * rank)
        with checkpoints.write(step) as path:
            (path / "inner").mkdir(parents=True)
            (path / "inner" / f"shard{rank}").write_text(str(step))
            BODY
"""
DUE = """
    saves = 0
    for step in range(1, 10**6):
        time.sleep(0.01)
        if ddpl.checkpoint_due(step):
            try:
                save(step, 0.1)
                ddpl.checkpoint_done(step)
            except OSError as error:
                ddpl.checkpoint_done(step, error=error)
            if (saves := saves + 1) == 3:
                break
"""


def checkpoints(desk):
    found = (desk.home / "run/checkpoints").glob("step-*")
    return [sorted(os.listdir(path / "inner")) for path in found]


def test_a_save_that_is_due_is_published_whole_though_a_rank_comes_late(desk):
    body = 'assert not (checkpoints.directory / f"step-{step}").exists()'
    desk.write(SHARDS.replace("BODY", body) + DUE)
    desk.run("--checkpoint-every=100ms main.py", workers=3)
    assert checkpoints(desk) == [["shard0", "shard1", "shard2"]] * 2


def test_nothing_is_published_if_one_rank_fails(desk):
    desk.write(SHARDS.replace("BODY", 'if rank == 1: raise OSError("full")') + DUE)
    desk.run("--checkpoint-every=100ms main.py", workers=2)
    assert checkpoints(desk) == []


@pytest.mark.parametrize("delay", [0, 0.5], ids=["together", "one after another"])
def test_a_save_of_the_scripts_own_loses_no_shard(desk, delay):
    desk.write(SHARDS.replace("BODY", "time.sleep(0.1)") + f"    save(7, {delay})")
    desk.run(workers=3)
    assert checkpoints(desk) == [["shard0", "shard1", "shard2"]]


def test_one_rank_of_several_may_write_a_directory(desk):
    desk.write(SHARDS.replace("BODY", "pass") + "    rank or (save(7, 0), print(checkpoints.newest().name))")
    assert "step-7" in desk.run(workers=2)
    assert checkpoints(desk) == [["shard0"]]


def test_a_block_that_writes_nothing_is_an_error(desk):
    desk.write("import ddpl\nwith ddpl.Checkpoints().write(1): pass")
    assert "FileNotFoundError" in desk.run(workers=2, code=1)
    # A rank that leaves first cannot know that no other will write.
    desk.write("""
        import os, time, ddpl
        if os.environ["RANK"] == "0":
            with ddpl.Checkpoints().write(1): pass
            open("left", "w").close()
        while not os.path.exists("left"): time.sleep(0.01)
    """)
    assert "nothing was written for step 1" in desk.run(workers=2)


def test_pytorchs_distributed_checkpoint_loads_again(desk):
    desk.write("""
        import ddpl, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        checkpoints, name = ddpl.Checkpoints(suffix=""), f"of-{dist.get_rank()}"
        with checkpoints.write(1) as path:
            dcp.save({name: torch.full([3], 1.0 + dist.get_rank())}, checkpoint_id=path)
        dist.barrier()
        dcp.load(state := {name: torch.zeros(3)}, checkpoint_id=checkpoints.newest())
        assert state[name].tolist() == [1.0 + dist.get_rank()] * 3
        dist.destroy_process_group()
    """)
    desk.run(workers=2)
