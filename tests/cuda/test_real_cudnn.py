"""The real cuDNN plans ddpl's convolutions for the GPUs that gpus.json describes. No plan is run."""

import json
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GPUS = json.loads((HERE / "gpus.json").read_text())
COMMON = GPUS.pop("all")
# The config, its keys, and how many convolutions it has. The preset `mlp` has none.
MODELS = {
    "resnet18": ("resnet.toml", "model.preset=resnet18 data.shape=[3,96,96] train.batch_size=512", 20),
    "resnet20": ("resnet.toml", "model.preset=resnet20 data.shape=[3,32,32] train.batch_size=128", 21),
    "resnet9": ("resnet.toml", "model.preset=resnet9 data.shape=[3,32,32] train.batch_size=32", 8),
    "net A": ("net-a.toml", "train.batch_size=64", 2),
}
KNOWN_PASSES = {}
# In one process, to share those.
pytestmark = pytest.mark.xdist_group("real-cudnn")


@pytest.fixture
def planned(machine, standins):
    """The options that put the real cuDNN behind a dry stand-in for a GPU."""

    def planned(gpu):
        return {
            "LD_LIBRARY_PATH": f"{standins}/planner:{standins}",
            "description": json.dumps(COMMON | GPUS[gpu]),
            "capability": GPUS[gpu]["deviceVer"] // 10,
            "memory_mib": 16384,
            "count": 1,
            "dry": 1,
        }

    return planned


def passes_of_a_step(machine, model, precision, **options):
    """For each, its engine and what it does about tensor cores."""
    config, keys, convolutions = MODELS[model]
    if config == "resnet.toml":
        keys += " data.train_samples=512"
    keys += f" train.precision={precision} train.device=cuda train.steps=1"
    line = " --set ".join([f"train {HERE.parents[1]}/benches/{config} --max-restarts 0", *keys.split()])
    step = machine.run(line, **options).split("launch: gather")[1]
    passes = re.findall(r"cuDNN engine=(\S+) tensor-cores=(\S+)", step)
    # The first layer has no input gradient.
    assert len(passes) == 3 * convolutions - 1
    return passes


@pytest.fixture
def passes(machine, planned):
    """Each case is planned once, though two tests look at it."""

    def passes(gpu, model, precision):
        if (case := (gpu, model, precision)) not in KNOWN_PASSES:
            KNOWN_PASSES[case] = passes_of_a_step(machine, model, precision, **planned(gpu))
        return KNOWN_PASSES[case]

    return passes


def check_plans(passes, precision):
    uses = {use for _, use in passes}
    if precision == "f32":
        assert "used" not in uses
    else:
        assert "unused" not in uses, "a pass has no tensor cores, though they are offered"
        assert "used" in uses


@pytest.mark.parametrize("precision", ["f32", "tf32", "bf16", "f16"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("gpu", GPUS)
def test_every_pass_gets_a_plan_with_the_tensor_cores_on_offer(passes, gpu, model, precision):
    check_plans(passes(gpu, model, precision), precision)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("wrong-sum-type", "cuDNN has no way to convolve"), ("misread-note", "though they are offered")],
)
def test_a_planted_bug_is_caught(machine, planned, fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_plans(passes_of_a_step(machine, "net A", "bf16", fault=fault, **planned("H100")), "bf16")


@pytest.mark.parametrize("gpu", GPUS)
def test_the_doctor_tests_most_of_the_engines_that_real_layers_get(machine, planned, passes, gpu):
    # Nothing is computed, so the doctor finds fault with every result.
    output = machine.run("doctor", code=1, **planned(gpu))
    # Only the results of steps are checked, and not those of trials.
    steps = re.findall(r"launch: gather(?:(?!launch: gather).)*?launch: sgd", output, re.DOTALL)
    tested = set(re.findall(r"cuDNN engine=(\S+)", "".join(steps)))
    engines = [
        engine
        for model in MODELS
        for precision in ["f32", "bf16"]
        for engine, _ in passes(gpu, model, precision)
    ]
    share = sum(engine in tested for engine in engines) / len(engines)
    print(f"{share:.0%} of {len(engines)} passes")
    assert share > 0.8
