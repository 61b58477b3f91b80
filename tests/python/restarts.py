"""Running a script with `ddpl.resume` in this process. It is a function, and a stop is an exception."""

import atexit
import math
import random

import ddpl
import numpy as np
import torch
from ddpl._resume import schedule, session
from torch import nn
from torch.utils.data import DataLoader

# More threads would only spin.
torch.set_num_threads(1)


class Stopped(BaseException):
    pass


def starter(tmp_path, monkeypatch):
    # So that it is put back for other tests.
    monkeypatch.setattr(DataLoader, "__iter__", DataLoader.__iter__)

    def start(script, stop=math.inf, directory="run"):
        def stopped(*_):
            raise Stopped

        runs = []
        monkeypatch.setenv("DDPL_RUN_DIR", str(tmp_path / directory))
        monkeypatch.setattr(session, "_sessions", {})
        monkeypatch.setattr(schedule.Timer, "is_due", lambda *_: runs[-1]._loops._session.step >= stop)
        monkeypatch.setattr(schedule.Timer, "saved", stopped)
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        try:
            return script(lambda **objects: runs.append(ddpl.resume(**objects)) or runs[-1])
        except Stopped:
            return None
        finally:
            for each in session._sessions.values():
                if each.replay:
                    atexit.unregister(each.replay._fail_at_exit)
                    each.replay.end()

    return start


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return True


def setting():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.1), nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), 0.05, 0.9), DataLoader(torch.randn(8, 2), 2, True)


def learn(model, optimizer, batch, scale=1.0):
    optimizer.zero_grad()
    (loss := (model(batch) - 1).square().mean() * scale).backward()
    optimizer.step()
    return loss.item()


def weights(model):
    return [*model.state_dict().values()]
