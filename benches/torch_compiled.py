"""Takes one step with a compiled model, prints its loss, and waits. Usage: torch_compiled.py MODEL"""

import sys
import time
from collections.abc import Callable

import torch
from torch import nn

WORDS, WIDTH = 1000, 128
BODIES: dict[str, Callable[[], list[nn.Module]]] = {
    "transformer": lambda: [nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True) for _ in range(2)],
    "perceptron": lambda: [nn.Linear(WIDTH, WIDTH), nn.GELU()],
}

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *BODIES[sys.argv[1]](), nn.Linear(WIDTH, WORDS))
optimizer, words = torch.optim.AdamW(model.parameters()), torch.randint(WORDS, (8, 32))
loss = nn.functional.cross_entropy(torch.compile(model)(words).flatten(0, 1), words.flatten())
loss.backward()
optimizer.step()
print("loss", loss.item(), flush=True)
time.sleep(600)
