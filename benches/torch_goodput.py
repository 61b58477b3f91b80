"""Trains under DDP for ever. It saves through `ddpl.resume`, or with torch.save every $SAVE_EVERY steps."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

# Before the slow imports, so that it can be killed in those too.
Path(f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))


def main() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    # torchrun's store outlives a restart, with the dead workers' addresses in it.
    store, rank, ranks = next(rendezvous("env://"))
    store = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    # As in fine-tuning, most of its 100 MB get no gradient.
    body = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(body, nn.Linear(1024, 100)))
    optimizer = torch.optim.AdamW(model.parameters())

    def steps_with_torch_save(every: int) -> Iterator[int]:
        first, path = 0, Path("checkpoint.pt")
        if path.exists():
            first, weights, moments = torch.load(path)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for step in itertools.count(first):
            yield step
            if rank == 0 and (step + 1) % every == 0:
                start = time.perf_counter()
                with open("partial.pt", "wb") as file:
                    torch.save((step + 1, model.state_dict(), optimizer.state_dict()), file)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace("partial.pt", path)
                with open("pauses", "a") as pauses:
                    print(time.perf_counter() - start, file=pauses)

    if "SAVE_EVERY" in os.environ:
        steps = steps_with_torch_save(int(os.environ["SAVE_EVERY"]))
    else:
        import ddpl

        steps = iter(ddpl.resume(model=model, optimizer=optimizer).steps(10**9))
    with open(f"steps-{rank}", "a", buffering=1) as log:
        for step in steps:
            optimizer.zero_grad()
            model(torch.randn(64, 1024)).square().mean().backward()
            optimizer.step()
            print(step + 1, time.time(), file=log)


if __name__ == "__main__":
    main()
