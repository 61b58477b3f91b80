"""The real DeepSpeed and FSDP under both trainers, which are told that the CPU is a GPU where they insist."""

import pytest
from test_auto_resume import HUGGING_FACE, LIGHTNING, check_stops

pytestmark = pytest.mark.slow
FOR_LIGHTNING = """
    from lightning.pytorch import accelerators, strategies
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    def result(*more, plain=result):
        with FSDP.summon_full_params(trainer.strategy.model):
            plain(*more)
    # FSDP gathers each moment of the optimiser into one buffer, and relies on this to copy it out.
    torch.Tensor.cpu = lambda tensor: tensor.clone()
    class Cpu(accelerators.CPUAccelerator, accelerators.CUDAAccelerator):
        def setup(self, trainer):
            pass
        @staticmethod
        def get_parallel_devices(count):
            return [torch.device("cpu", 0)] * count
    strategies.deepspeed._validate_device_index_selection = lambda devices: None
    class Fsdp(strategies.FSDPStrategy):
        def _setup_model(self, model):
            return FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
    options |= dict(accelerator=Cpu(), strategy=STRATEGY)
    def main"""
FSDP_FOR_ACCELERATE = """
    import accelerate
    def pretend(state, *more, plain=accelerate.state.AcceleratorState.__init__, **options):
        plain(state, *more, **options)
        if plugin := options.get("fsdp_plugin") or getattr(state, "fsdp_plugin", None):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    accelerate.state.AcceleratorState.__init__ = pretend
    Model._no_split_modules = ["Linear"]
    options |= dict(fsdp=True, fsdp_config=dict(version=2, state_dict_type="%s"))
    def main"""
ZERO = """
    import accelerate
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    batch = dict(train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto")
    options |= dict(deepspeed=batch | dict(zero_optimization=dict(stage=%d)))
    def main"""
STOPS = ["step 3", "step 13"]


@pytest.mark.parametrize(
    "strategy", ["strategies.DeepSpeedStrategy(stage=2)", "strategies.DeepSpeedStrategy(stage=3)", "Fsdp()"]
)
def test_lightning_ends_as_an_unbroken_run_does(desk, strategy):
    source = LIGHTNING.replace("\n    def main", FOR_LIGHTNING.replace("STRATEGY", strategy))
    source = source.replace('torch.load(best.best_model_path)["state_dict"]["net.0.bias"].tolist()', "None")
    check_stops(desk, source, "two ranks", STOPS)


@pytest.mark.parametrize(
    "sharding",
    [ZERO % 2, ZERO % 3, FSDP_FOR_ACCELERATE % "FULL_STATE_DICT", FSDP_FOR_ACCELERATE % "SHARDED_STATE_DICT"],
    ids=["ZeRO 2", "ZeRO 3", "FSDP", "FSDP saved in parts"],
)
def test_the_hugging_face_trainer_ends_as_an_unbroken_run_does(desk, sharding):
    source = HUGGING_FACE.replace("\n    def main", sharding)
    if "deepspeed" in sharding:
        source = source.replace("use_cpu=True", 'ddp_backend="gloo"')
    check_stops(desk, source, "two ranks", STOPS)
