"""Choosing cuDNN's engines, and keeping the choice. The stand-in's differ in speed and rounding."""

import json
import re
import shutil
from pathlib import Path

import pytest

FIXTURE = Path(__file__).parents[1] / "fixtures/engines-1.json"
PLAIN, TENSOR_CORES, FASTEST = "3", "4", "5"
# With this, TENSOR_CORES is faster than FASTEST.
OTHER_TIMING = {"fault": "other-timing"}


def used(output, rank=r"\d"):
    return set(re.findall(rf"^(?:\[{rank}\] )?trace: cuDNN computes with engine (\d)", output, re.MULTILINE))


def kept(machine, run):
    return json.loads((machine.home / run / "engines.json").read_text())["engines"]


@pytest.mark.parametrize("precision", ["tf32", "bf16", "f16"])
def test_all_ranks_take_the_fastest_deterministic_engine_that_rank_0_finds(machine, precision):
    output = machine.train("run", f"steps=2 precision={precision}", gpus=2, trace=1, fault="other-timing@1")
    assert used(output, 0) == used(output, 1) == {FASTEST}
    assert list(kept(machine, "run").values()) == ["eng4_k2=1"] * 5


def test_f32_is_not_timed(machine):
    output = machine.train("run", "steps=2 cuda_graph=false", trace=1)
    assert used(output) == {PLAIN}
    assert "a graph" not in output
    assert not (machine.home / "run/engines.json").exists()


def test_a_resume_keeps_the_choice_though_timing_would_change_it(machine):
    machine.train("unbroken", "precision=tf32", gpus=2)
    machine.train("other", "precision=tf32", gpus=2, **OTHER_TIMING)
    machine.train("broken", "precision=tf32 steps=10", gpus=2)
    machine.train("broken", "precision=tf32", gpus=2, **OTHER_TIMING)
    assert machine.weights("broken") == machine.weights("unbroken") != machine.weights("other")


def test_another_kind_of_gpu_gets_choices_of_its_own(machine):
    machine.train("run", "precision=bf16 steps=1")
    output = machine.train("run", "precision=bf16 steps=2", capability=80, trace=1, **OTHER_TIMING)
    assert used(output) == {TENSOR_CORES}
    assert used(machine.train("run", "precision=bf16 steps=3", trace=1, **OTHER_TIMING)) == {FASTEST}


def test_what_is_not_timed_takes_tensor_cores_before_an_earlier_suggestion(machine):
    output = machine.train("run", "precision=bf16 steps=1", gpus=2, second_capability=80, trace=1)
    assert used(output, 1) == {TENSOR_CORES}
    assert used(machine.run("eval train.toml --run-dir run --set train.precision=bf16", trace=1)) == {
        TENSOR_CORES
    }


def test_a_model_with_more_choices_than_fit_in_one_message(machine):
    layers = "".join(f'{{type="conv",channels={8 * (1 + n % 41)},kernel=1}},' for n in range(41))
    model = f'model.layers=[{layers}{{type="flatten"}},{{type="linear",features=10}}] data.shape=[3,1,2]'
    output = machine.train("run", f"{model} precision=tf32 steps=1", gpus=2, trace=1)
    assert len(kept(machine, "run")) == 122
    assert used(output, 1) == {FASTEST}


def test_choices_of_format_1_are_followed(machine):
    (machine.home / "run").mkdir()
    shutil.copy(FIXTURE, machine.home / "run/engines.json")
    assert used(machine.train("run", "precision=bf16 steps=1", trace=1, cudnn=92801)) == {TENSOR_CORES}


@pytest.mark.parametrize(
    ("old", "new", "code", "complaint"),
    [
        ("eng4", "eng77", 0, "warning: cuDNN no longer offers an engine that"),
        ("}", "", 0, "engines.json is damaged"),
        ('"format": 1', '"format": 2', 2, "engines.json was written by a newer ddpl"),
    ],
)
def test_choices_that_cannot_be_followed_are_named(machine, old, new, code, complaint):
    machine.train("run", "precision=bf16 steps=1")
    before, path = kept(machine, "run"), machine.home / "run/engines.json"
    path.write_text(path.read_text().replace(old, new))
    assert machine.train("run", "precision=bf16 steps=2", code=code).count(complaint) == 1
    assert kept(machine, "run") == before


def test_a_lack_of_memory_does_not_choose_another_engine(machine):
    assert "out of GPU memory" in machine.train("run", "precision=bf16", code=2, fault="no-room-for-a-plan")
