"""For `ddpl verify`: a digest of all that a step leaves behind."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from . import generators, objects
from .encoding import Encoder
from .marks import label_of
from .scopes import Place
from .state import TrainingState
from .tensor_file import raw_bytes


def fingerprint(kind: str, name: str, state: Any) -> Iterator[dict[str, Any]]:
    """Nothing, for what could not be saved either."""
    with contextlib.suppress(TypeError):
        encoder = Encoder()
        digest, square = hashlib.sha256(json.dumps(encoder.encode(state, "")).encode()), 0.0
        for tensor in encoder.tensors.values():
            digest.update(raw_bytes(tensor))
            if tensor.is_floating_point():
                square += float(tensor.detach().float().square().sum())
        yield {"kind": kind, "name": name, "value": digest.hexdigest(), "size": square**0.5}


def fingerprints(state: TrainingState, place: Place, batch: Any) -> list[dict[str, Any]]:
    found = [*fingerprint("batch", "the batch", batch)]
    for name, generator in state.generators.all().items():
        found += fingerprint("generator", label_of(name) or name, generators.state_of(generator))
    for name, value in state.objects.items():
        found += fingerprint("object", name, objects.state_of(value))
    for key, value in state.values.items():
        found += fingerprint("variable", f"run.state[{key!r}]", value)
    for name, value in state.variables.plain_values(*place):
        found += fingerprint("variable", name, value)
    return found
