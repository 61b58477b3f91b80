"""Usage: chain.py STEPS GATE. A light job whose result changes if any step is lost or repeated.

After STEPS it goes on with empty steps until the file GATE exists.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import ddpl

rank, size, run_dir = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), ddpl.run_dir()
steps, gate = int(sys.argv[1]), Path(sys.argv[2])
agent = Path(f"/proc/{os.getppid()}/stat").read_text().rsplit(")")[-1].split()[1]
(run_dir / f"agent-{rank}").write_text(agent)

saved = run_dir / "saved"
start, state = saved.read_text().split() if saved.exists() else (0, "0")
step = int(start)
# In place of a collective: nothing is saved before every rank has loaded.
loaded = [run_dir / f"loaded-{os.environ['MASTER_PORT']}-{each}" for each in range(size)]
loaded[rank].touch()
ddpl.begin(step)
while step < steps or not gate.exists():
    step += 1
    time.sleep(0.25)
    if step <= steps:
        state = hashlib.sha256(f"{state} {step} {size}".encode()).hexdigest()
    if ddpl.checkpoint_due(step):
        if rank == 0:
            while not {*loaded} <= {*run_dir.iterdir()}:
                time.sleep(0.1)
            (run_dir / "saving").write_text(f"{step} {state}")
            (run_dir / "saving").replace(saved)
        ddpl.checkpoint_done(step)
if rank == 0:
    (run_dir / "result").write_text(state)
