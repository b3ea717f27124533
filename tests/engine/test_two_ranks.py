"""Two real ranks with accumulation, against a plain PyTorch loop. SGD shows a wrong gradient scale; Adam hides it."""

import pytest

from tests.support.pairs import write_pairs
from tests.support.processes import train_under_deepspeed
from tests.support.reference import train_plainly
from tests.support.workspace import engine_json

pytestmark = pytest.mark.integration

STAGES = range(4)
# The fraction of the weights' movement by which a run may miss the fp32 reference.
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}
CLIPPING = 1.7  # some steps' norms are above it and some below
BASE = {"steps": 4, "schedule__warmup": 0, "optimizer__weight_decay": 0.1}
SGD = BASE | {"optimizer__name": "sgd", "optimizer__lr": 0.1}
# The scale doubles every second step, which is when DeepSpeed's own would unscale wrongly.
DYNAMIC = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}


def engine(stage, precision="fp32", **entries):
    entries = ({"fp16": DYNAMIC} if precision == "fp16" else {}) | entries
    return engine_json(stage, precision, **{"gradient_accumulation_steps": 3, "gradient_clipping": CLIPPING} | entries)


NUMERICS = {
    f"{precision}-stage{stage}{'-offload' * offload}": (
        precision,
        {"deepspeed": engine(stage, precision, offload=offload)},
    )
    for precision in TOLERANCE
    for stage in STAGES
    for offload in ([False, True] if stage else [False])
}
for stage in STAGES:
    static = {"enabled": True, "loss_scale": 512}
    NUMERICS |= {
        f"static-stage{stage}": ("fp16", {"deepspeed": engine(stage, fp16=static)}),
        f"recomputed-stage{stage}": ("fp32", {"deepspeed": engine(stage), "model__activation_checkpointing": True}),
        f"fillers-stage{stage}": ("fp32", {"deepspeed": engine(stage, gradient_accumulation_steps=5)}),
        f"sized-stage{stage}": (
            "fp32",
            {"deepspeed": engine(stage, gradient_accumulation_steps="auto"), "batch__micro_tokens": 30},
        ),
    }
    for precision, dtype in (("bf16", "bfloat16"), ("fp16", "float16")):
        autocast = {"torch_autocast": {"enabled": True, "dtype": dtype}, "fp16": DYNAMIC | {"enabled": False}}
        NUMERICS[f"autocast-{precision}-stage{stage}"] = (precision, {"deepspeed": engine(stage, **autocast)})

for precision, stage in (("fp32", 1), ("bf16", 2)):
    usual = {"stage": stage, "round_robin_gradients": True, "overlap_comm": True, "offload_param": {"device": "cpu"}}
    usual |= {"reduce_bucket_size": 200, "parameter_alignment": True}
    entries = {"zero_optimization": usual, "prescale_gradients": True, "gradient_predivide_factor": 8}
    NUMERICS[f"tuned-{precision}-stage{stage}"] = (precision, {"deepspeed": engine(stage, precision, **entries)})

SHARDED = ("adamw", "adam", "bertadam", "lamb", "stable_adamw", "muon")
OPTIMIZERS = [*((name, stage) for name in SHARDED for stage in STAGES), ("adafactor", 0)]
PAIRS = {"objective__name": "bert", "eval_every": 3, "data__holdout": 0.1}
FAULTS = [("gradient", precision, stage) for precision in TOLERANCE for stage in STAGES]
FAULTS += [("loss", precision, stage) for stage, precision in enumerate(["fp16", "bf16", "fp16", "fp32"])]


@pytest.fixture(scope="module")
def evaluated(module_workspace):
    return PAIRS | {"data__minimal_pairs": write_pairs(module_workspace.folder / "minimal_pairs.jsonl", 31)}


@pytest.fixture(scope="module")
def runs(module_workspace, evaluated):
    flags = module_workspace.flags
    jobs = [{"flags": flags(name, **SGD | settings)} for name, (_, settings) in NUMERICS.items()]
    for name, stage in OPTIMIZERS:
        jobs.append({"flags": flags(f"{name}-{stage}", **BASE, optimizer__name=name, deepspeed=engine(stage))})
    for stage in STAGES:
        accumulating = engine(stage, gradient_accumulation_steps=5)
        jobs.append({"flags": flags(f"pairs-{stage}", **evaluated, deepspeed=accumulating)})
        jobs.append({"flags": flags(f"mlm-{stage}", steps=12, deepspeed=engine(stage))})
    for offload in (False, True):
        settings = BASE | {"optimizer__name": "lamb", "deepspeed": engine(1, "bf16", offload=offload)}
        jobs.append({"flags": flags(f"lamb-bf16-{offload}", **settings)})
    for kind, precision, stage in FAULTS:
        settings = SGD | {"deepspeed": engine(stage, precision)}
        spoil = {"kind": kind, "steps": [2], "rank": 1}
        jobs.append({"flags": flags(f"{kind}-{precision}-{stage}", **settings), "spoil": spoil})
    train_under_deepspeed(module_workspace.folder, jobs)
    return module_workspace


@pytest.fixture(scope="module")
def plain_sgd(module_workspace):
    trained = train_plainly(module_workspace.experiment(**SGD), clipping=CLIPPING)
    assert min(trained.grad_norms) < CLIPPING < max(trained.grad_norms)
    return trained


@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_with_accumulation_give_the_losses_of_one_without(runs, evaluated, stage):
    runs.train("one", steps=12, deepspeed=engine_json(0, gradient_clipping=CLIPPING))
    assert runs.series(f"mlm-{stage}") == pytest.approx(runs.series("one"), abs=1e-4)
    assert runs.series(f"mlm-{stage}", "tokens") == runs.series("one", "tokens")
    runs.train("one-pairs", **evaluated, deepspeed=engine_json(0, gradient_clipping=CLIPPING))
    for key in ("loss", "nsp_loss", "eval_loss", "eval_nsp_accuracy", "minimal_pairs_accuracy"):
        assert runs.series(f"pairs-{stage}", key) == pytest.approx(runs.series("one-pairs", key), abs=1e-4)


@pytest.mark.parametrize("name", NUMERICS)
def test_every_stage_and_precision_follows_plain_pytorch(runs, plain_sgd, name):
    tolerance = TOLERANCE[NUMERICS[name][0]]
    assert plain_sgd.error_of(runs.weights(name)) < tolerance
    assert runs.series(name, "grad_norm") == pytest.approx(plain_sgd.grad_norms, rel=tolerance)


@pytest.mark.parametrize(("name", "stage"), OPTIMIZERS)
def test_every_optimizer_follows_its_reference(runs, name, stage):
    plain = train_plainly(runs.experiment(**BASE, optimizer__name=name), clipping=CLIPPING)
    weights = runs.weights(f"{name}-{stage}")
    if name == "adafactor":
        # A key's bias has no true gradient, and with no epsilon Adafactor makes full steps of its rounding noise.
        weights |= {key: value for key, value in plain.weights.items() if key.endswith("key.bias")}
    # torch.optim.Muon orthogonalises in bf16.
    assert plain.error_of(weights) < (5e-2 if name == "muon" else 1e-3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_muon_gives_the_losses_of_stage_0(runs, stage):
    assert runs.series(f"muon-{stage}") == pytest.approx(runs.series("muon-0"), abs=1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_lamb_finds_its_parameters_in_bf16_too(runs, offload):
    plain = train_plainly(runs.experiment(**BASE, optimizer__name="lamb"), clipping=CLIPPING)
    assert plain.error_of(runs.weights(f"lamb-bf16-{offload}")) < 0.1


@pytest.mark.parametrize(("kind", "precision", "stage"), FAULTS)
def test_a_non_finite_step_on_one_rank_is_skipped_by_all(runs, kind, precision, stage):
    name = f"{kind}-{precision}-{stage}"
    plain = train_plainly(runs.experiment(**SGD), clipping=CLIPPING, skip=[2])
    assert runs.series(name, "skipped_steps") == [0, 1, 1, 1]
    assert plain.error_of(runs.weights(name)) < TOLERANCE[precision]
