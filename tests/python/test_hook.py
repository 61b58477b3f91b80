"""Scripts that know nothing of ddpl, on a cluster that signals every process."""

import signal

import pytest

METHODS = ["fork", "spawn", "forkserver"]
SAVES_ON_A_SIGNAL = """
    import os, signal, sys, time
    from pathlib import Path
    import torch

    def save(*_):
        with open("saves", "a") as file:
            print(os.getpid() == me, file=file)

    if __name__ == "__main__":
        me = os.getpid()
        signal.signal(signal.SIGUSR1, save)
        loader = torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context=sys.argv[1])
        left = 50
        for step, _ in enumerate(loader):
            time.sleep(0.01)
            if step == 4:
                Path("up").touch()
            # The children must still deliver for a while after the signal.
            left -= os.path.exists("saves")
            if not left:
                sys.exit()
"""


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGUSR1, 75), (signal.SIGTERM, 143)], ids=["USR1", "TERM"]
)
def test_only_the_rank_saves_and_its_loader_survives(desk, method, number, code):
    desk.write(SAVES_ON_A_SIGNAL)
    process = desk.start(f"main.py {method}")
    desk.wait_for("up")
    desk.signal_all(process, number)
    output = desk.finish(process, code)
    assert (desk.home / "saves").read_text() == "True\n"
    assert "[0]" not in output
    assert "warning" not in output


def test_without_the_hook_the_children_save_too(desk):
    desk.write(SAVES_ON_A_SIGNAL)
    process = desk.start("--no-python-hook main.py fork")
    desk.wait_for("up")
    desk.signal_all(process, signal.SIGUSR1)
    desk.finish(process, 75)
    assert "False" in (desk.home / "saves").read_text()


@pytest.mark.parametrize("method", METHODS)
def test_pools_and_subprocesses_behave_as_before(desk, method):
    desk.write("""
        import multiprocessing, os, re, signal, subprocess, sys, threading, time

        def end_a_program():
            program = subprocess.Popen(["sleep", "100"])
            program.terminate()
            return program.wait(), os.system("kill $$; sleep 100"), threading.active_count()

        def wait(ready, how):
            if how == "handler":
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
            if how == "session":
                os.setsid()
            ready.set()
            if how == "exec":
                os.execvp("sleep", ["sleep", "100"])
            if how == "gil":
                re.match("(a+)+b", "a" * 100)
            time.sleep(100)

        if __name__ == "__main__":
            signal.signal(signal.SIGUSR1, print)
            context = multiprocessing.get_context(sys.argv[1])
            with context.Pool(2) as pool:
                print(pool.apply(end_a_program))
                pool.apply_async(time.sleep, [100])
            for how in ["handler", "session", "exec", "gil", *["at once"] * 10]:
                ready = context.Event()
                child = context.Process(target=wait, args=(ready, how))
                child.start()
                if how != "at once":
                    ready.wait()
                    time.sleep(0.1)
                child.terminate()
                child.join(10)
                print(child.exitcode)
                child.kill()
            print(end_a_program())
    """)
    printed = [line for line in desk.run(f"main.py {method}").splitlines() if line.startswith("[0]")]
    assert printed == ["[0] (-15, 15, 1)", "[0] 7", *["[0] -15"] * 13, "[0] (-15, 15, 1)"]


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_outlives_the_notice_and_leaves_the_saving_to_the_rank(desk, method):
    desk.write("""
        import multiprocessing, os, pathlib, signal, sys, time
        if __name__ == "__main__":
            signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"saved-{os.getpid()}").touch())
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                child = pool.apply(os.getpid)
                pathlib.Path("up").touch()
                while not os.path.exists(f"saved-{os.getpid()}"):
                    time.sleep(0.01)
                assert pool.apply(os.getpid) == child
    """)
    process = desk.start(f"main.py {method}")
    desk.wait_for("up")
    desk.signal_all(process, signal.SIGUSR1)
    desk.finish(process, 75)
    assert len(list(desk.home.glob("saved-*"))) == 1


def test_a_program_that_a_data_loader_starts_can_be_ended(desk):
    desk.write("""
        import os, subprocess, torch

        def end_a_program(_):
            program = subprocess.Popen(["sleep", "100"])
            program.terminate()
            return program.wait(), os.system("kill $$; sleep 100")

        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=end_a_program))
    """)
    assert "[0] (-15, 15)" in desk.run()


def test_the_users_own_sitecustomize_and_path_still_count(desk):
    desk.write("MINE = True", "site/sitecustomize.py")
    desk.write("import sitecustomize, sys; print(sitecustomize.MINE, sys.path[0], '' in sys.path)")
    assert f"[0] True {desk.home} False\n" in desk.run(PYTHONPATH="site")
    desk.write("import not_installed", "site/sitecustomize.py")
    desk.write("")
    assert "No module named 'not_installed'" in desk.run(PYTHONPATH="site")


def test_a_script_without_a_handler_still_dies_of_term(desk):
    desk.write("import pathlib, time; pathlib.Path('up').touch(); time.sleep(1000)")
    process = desk.start()
    desk.wait_for("up")
    desk.signal_all(process, signal.SIGTERM)
    assert "killed by SIGTERM before it could save" in desk.finish(process, 143)


def test_a_notice_during_the_imports_is_kept(desk):
    desk.write("""
        import pathlib, signal, sys, time
        pathlib.Path("up").touch()
        time.sleep(1)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
        time.sleep(1000)
    """)
    process = desk.start(workers=1)
    desk.wait_for("up")
    desk.signal_all(process, signal.SIGUSR1)
    assert "[0] saved" in desk.finish(process, 75)
