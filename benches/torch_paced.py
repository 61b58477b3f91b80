"""Usage: torch_paced.py SECONDS. A small training that sleeps as it would wait for a GPU."""

import sys
import time

import ddpl
import torch
from torch import nn

STEP_SECONDS = 0.5

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
run = ddpl.resume(model=model, optimizer=optimizer)
for _ in run.steps(int(float(sys.argv[1]) / STEP_SECONDS)):
    inputs = torch.randn(8, 16)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    time.sleep(STEP_SECONDS)
(ddpl.run_dir() / "weights").write_text(str([each.tolist() for each in model.parameters()]))
