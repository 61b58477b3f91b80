"""`--auto-resume`: gives an unedited script's trainers their callbacks. Without it, tells a job of that."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

after_import = __import__("_ddpl_after_import").after_import
IS_ON = "_DDPL_AUTO_RESUME" in os.environ
_trainers_at_work = 0


def _is_ddpls(callback: object) -> bool:
    return any(it.__module__ in ("ddpl.lightning", "ddpl.huggingface") for it in type(callback).__mro__)


def _asks_ddpl() -> bool:
    return "ddpl._channel" in sys.modules and sys.modules["ddpl._channel"].channel.has_joined


@functools.cache
def _tell_of_the_flag() -> None:
    is_at_risk = "SLURM_JOB_ID" in os.environ and "_DDPL_RESUME_WORDS" not in os.environ
    if is_at_risk and os.environ.get("RANK") == "0" and not _asks_ddpl():
        print(
            "ddpl: this trainer will not save when the job has to stop. With `ddpl run --auto-resume` it"
            " does, and goes on from there",
            file=sys.stderr,
        )


def _serving(owner: type, name: str, callbacks_of: Any, serve: Any) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapper(trainer: Any, *arguments: Any, **options: Any) -> Any:
        global _trainers_at_work
        # One that a callback starts, as to probe a model, is a part of the outer one's step.
        if _trainers_at_work or any(map(_is_ddpls, callbacks_of(trainer))):
            return plain(trainer, *arguments, **options)
        if not IS_ON:
            _tell_of_the_flag()
            return plain(trainer, *arguments, **options)
        _trainers_at_work += 1
        try:
            return serve(plain, inspect.signature(plain).bind(trainer, *arguments, **options))
        finally:
            _trainers_at_work -= 1

    setattr(owner, name, wrapper)


def _fit(plain: Any, call: inspect.BoundArguments) -> Any:
    trainer = call.args[0]
    # A tuner's trials are repeated at each start.
    if trainer.fast_dev_run or any(getattr(it, "_early_exit", False) for it in trainer.callbacks):
        return plain(*call.args, **call.kwargs)
    from ddpl import _trainers
    from ddpl._trainers.turns import next_turn

    _trainers.lightning_in_use = plain.__module__.partition(".")[0]
    from ddpl.lightning import Callback

    callback = Callback()
    callback._turn = next_turn(".ckpt")
    if start := callback._turn.start():
        call.arguments["ckpt_path"] = start
        if "weights_only" in call.signature.parameters:
            # It is this job's own, and may hold the script's hyperparameters.
            call.arguments["weights_only"] = False
    trainer.callbacks.append(callback)
    try:
        return plain(*call.args, **call.kwargs)
    finally:
        trainer.callbacks[:] = [it for it in trainer.callbacks if it is not callback]


def _train(plain: Any, call: inspect.BoundArguments) -> Any:
    from ddpl._trainers.turns import next_turn
    from ddpl.huggingface import Callback, _with_saves

    trainer, callback = call.args[0], Callback()
    callback._turn = next_turn("")
    if start := callback._turn.start():
        call.arguments["resume_from_checkpoint"] = str(start)
    trainer.add_callback(callback)
    try:
        return _with_saves(plain)(*call.args, **call.kwargs)
    finally:
        trainer.remove_callback(callback)


def _refuse_other_training(*_: object) -> None:
    if _trainers_at_work or _asks_ddpl():
        return
    print(
        "error: --auto-resume serves Lightning and the Hugging Face Trainer, and this script trains"
        " without them\n  help: `ddpl adopt`, in place of `ddpl run --auto-resume`, shows the few"
        " lines to change",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)


def _watch_for_other_training(torch: Any) -> None:
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(_refuse_other_training)

    # For a script that changes its weights by hand. One with a trainer may only be measuring them.
    @functools.wraps(plain := torch.autograd.backward)
    def backward(*arguments: Any, **options: Any) -> Any:
        torch.autograd.backward = plain
        if not {"lightning", "pytorch_lightning", "transformers"} & sys.modules.keys():
            _refuse_other_training()
        return plain(*arguments, **options)

    torch.autograd.backward = backward


def install() -> None:
    def serve_lightning(module: Any) -> None:
        _serving(module.Trainer, "fit", lambda trainer: trainer.callbacks, _fit)

    def serve_hugging_face(module: Any) -> None:
        _serving(module.Trainer, "train", lambda trainer: trainer.callback_handler.callbacks, _train)

    after_import("lightning.pytorch.trainer.trainer", serve_lightning)
    after_import("pytorch_lightning.trainer.trainer", serve_lightning)
    after_import("transformers.trainer", serve_hugging_face)
    if IS_ON:
        after_import("torch", _watch_for_other_training)
