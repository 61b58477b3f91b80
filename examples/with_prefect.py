"""A Prefect flow that trains on a Dask cluster. A retry of the task goes on from the last save.

python examples/with_prefect.py tcp://SCHEDULER:8786
"""

import argparse

import ddpl.dask
import torch
import torch.distributed as dist
from distributed import Client
from prefect import flow, runtime, task


def train(steps: int) -> float:
    """Runs in each rank, and fits a line."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    run = ddpl.resume(model=model, optimizer=optimizer)
    for step in run.steps(steps):
        inputs = torch.randn(32, 16)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.state["loss"] = loss.item()
        ddpl.log(step + 1, loss=loss)
    dist.destroy_process_group()
    return float(run.state["loss"])


@task(retries=3)
def fit(scheduler: str, steps: int, save_every: str) -> float:
    # The same for each retry, and new for each run of the flow.
    run_dir = f"ddpl-runs/prefect-{runtime.flow_run.id}"
    with Client(scheduler) as client:
        options = [f"--checkpoint-every={save_every}"]
        return ddpl.dask.run(client, train, steps, run_dir=run_dir, options=options)[0]


@flow
def training(scheduler: str, steps: int, save_every: str) -> None:
    print("final loss:", fit(scheduler, steps, save_every))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scheduler")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--save-every", default="10m")
    training(**vars(parser.parse_args()))
