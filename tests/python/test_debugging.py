"""A breakpoint in one of several workers, on a terminal."""

import os
import pty
import select
import subprocess
import time

import pytest


@pytest.mark.parametrize("rank", [0, 2])
def test_a_breakpoint_prompts_and_is_no_hang(desk, rank):
    desk.write(f"""
        import ddpl, os
        ddpl.checkpoint_due(1)
        if os.environ["RANK"] == "{rank}":
            breakpoint()
            print("hello", input("name? "))
            open("over", "w").close()
        while not os.path.exists("over"):
            __import__("time").sleep(0.05)
    """)
    screen, terminal = pty.openpty()
    command = [desk.ddpl, "run", "--nproc-per-node=3", "--hang-timeout=2s", "main.py"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    desk.processes.append(subprocess.Popen(command, cwd=desk.home, env=desk.env, **streams))

    def expect(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([screen], [], [], 100)[0], shown
            shown += os.read(screen, 4096)
            assert b"no progress" not in shown

    expect(f"[{rank}] (Pdb) ")
    time.sleep(6)
    for typed, answer in [("p 6 * 7", "42"), ("c", "name? "), ("you", "hello you")]:
        os.write(screen, f"{typed}\n".encode())
        expect(answer)
    assert desk.processes[-1].wait(100) == 0
