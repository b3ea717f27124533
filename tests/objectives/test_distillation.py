"""Distillation against plain code on stock models, and a student that starts from its teacher's layers."""

import shutil

import pytest
import torch
import transformers
from torch.nn import functional

import pretrain
from pretrain import UserError
from pretrain.checkpoints.format import Checkpoint
from pretrain.models.batch import PackedBatch
from pretrain.objectives import divergences
from pretrain.objectives.scoring import ModelWithLoss
from tests.support import stages
from tests.support.embeddings import LOADED, PLAIN_STEPS, write_encoder
from tests.support.objectives import small
from tests.support.processes import train_on_two_ranks
from tests.support.reference import padded
from tests.support.workspace import PIECES, StopAfter, engine_json

pytestmark = pytest.mark.slow

MASKED_LM = transformers.AutoModelForMaskedLM
RELATIONS = {"objective__distillation": "relations"}
PROJECTIONS = {
    "bert": ["encoder.layer.{}.attention.self." + name for name in ("query", "key", "value")],
    "deberta-v2": ["encoder.layer.{}.attention.self." + name for name in ("query_proj", "key_proj", "value_proj")],
    "distilbert": ["transformer.layer.{}.attention." + name for name in ("q_lin", "k_lin", "v_lin")],
    "modernbert": ["layers.{}.attn.Wqkv"],
}


def taught(workspace, family="bert", **more):
    shape = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 3}
    teacher = write_encoder(workspace.folder / "teacher", family, MASKED_LM, **shape)
    return {"objective__name": "distill", "teacher__name": teacher, "tokenizer__name": None} | more


def plain_relations(model, layer, ids, heads):
    """Log-probabilities as [3, heads, tokens, tokens], for one sequence."""
    found = {}
    for name in PROJECTIONS[model.config.model_type]:
        module = model.get_submodule(name.format(layer))
        module.register_forward_hook(lambda module, _, output: found.update({module: found.get(module, output)}))
    model(torch.tensor(ids)[None])
    for module in found:
        module._forward_hooks.clear()
    rows = torch.cat(list(found.values()), -1).view(len(ids), 3, heads, -1).permute(1, 2, 0, 3)
    return (rows @ rows.mT / rows.shape[-1] ** 0.5).log_softmax(-1)


@pytest.mark.parametrize(
    ("teacher", "student", "more"),
    [
        ("bert", "bert", {"objective__temperature": 3, "objective__mlm_weight": 0.7}),
        ("modernbert", "deberta-v2", {}),
        ("bert", "bert", RELATIONS | {"teacher__layer": 2, "objective__relation_heads": 4}),
        ("modernbert", "distilbert", RELATIONS),
        ("deberta-v2", "modernbert", RELATIONS),
        ("bert", "deberta-v2", RELATIONS),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_plain_code(workspace, monkeypatch, teacher, student, more):
    monkeypatch.setattr(divergences, "_CPU_BLOCK", 900)
    shape = {"model__name": f"{student}-tiny", "model__overrides": small(f"{student}-tiny")}
    settings = taught(workspace, teacher, **shape | more)
    setup = stages.set_up(workspace.experiment(**settings))
    task, stock, config = setup.inputs.objective, setup.model.stock, setup.experiment.objective
    for parameter in stock.parameters():
        parameter.data += 0.3 * torch.randn(parameter.shape)
    examples = [setup.data.train_examples.build(*setup.data.order.at(position)) for position in range(14)]
    batch, model = PackedBatch.of(examples, task.terms), ModelWithLoss(setup.model, task)
    ours = model(batch, False)[0] @ torch.tensor(task.weights) / len(batch.targets[task.terms[0]].labels)
    assert not model(PackedBatch.of([task.filler()], task.terms), True)[0].any()
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    our_gradients = torch.autograd.grad(ours, trained, materialize_grads=True)

    setup.model.restore()
    frozen = MASKED_LM.from_pretrained(settings["teacher__name"]).requires_grad_(False)
    if config.distillation == "logits":
        inputs = padded(examples, 0)
        outputs, is_masked = (stock(**inputs), frozen(**inputs)), inputs["labels"] >= 0
        own, wanted = ((output.logits[is_masked] / config.temperature).log_softmax(-1) for output in outputs)
        divergence = functional.kl_div(own, wanted, reduction="batchmean", log_target=True)
        theirs = config.mlm_weight * outputs[0].loss + config.temperature**2 * divergence
    else:
        heads, theirs = config.relation_heads or 2, 0
        for ids in (example.input_ids for example in examples):
            own = plain_relations(stock, 1, ids, heads)
            wanted = plain_relations(frozen.base_model, more.get("teacher__layer", 3), ids, heads)
            theirs += functional.kl_div(own, wanted, reduction="sum", log_target=True) / heads / len(batch.input_ids)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    their_gradients = torch.autograd.grad(theirs, trained, materialize_grads=True)
    torch.testing.assert_close(our_gradients, their_gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("more", "auto"), [({}, MASKED_LM), (RELATIONS, transformers.AutoModel)])
def test_a_student_learns_resumes_and_is_stored_without_its_teacher(workspace, more, auto):
    settings = taught(workspace, steps=12, eval_every=12, optimizer__lr=0.01, **more)
    straight = workspace.train("straight", **settings)
    workspace.train(callbacks=[StopAfter(5)], **settings)
    run = workspace.train(**settings).output
    first, last = workspace.series(key="eval_loss" if more else "eval_distill_loss")
    assert workspace.series() == workspace.series("straight") and last < first
    assert pretrain.evaluate(run, sample_bytes=100)["loss"] == pytest.approx(straight.eval_loss, rel=1e-5)

    model, report = auto.from_pretrained(run / "model", output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == [type(model).__name__]
    stored = {key.partition("/")[2] for key in Checkpoint(run / "checkpoints/step-12").shapes}
    assert stored == {name for name, _ in model.named_parameters() if "pooler" not in name}
    pretrain.convert(run / "checkpoints/step-12", workspace.folder / "converted")
    converted = auto.from_pretrained(workspace.folder / "converted")
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0)

    write_encoder(settings["teacher__name"], "bert", MASKED_LM)
    with pytest.raises(UserError, match="fingerprint of the teacher's weights"):
        workspace.train(**settings | {"steps": 13})
    shutil.rmtree(settings["teacher__name"])
    assert workspace.train("next", model__name=run, **LOADED, steps=1).finished


@pytest.mark.integration
def test_two_ranks_give_the_curve_of_one(workspace):
    settings = taught(workspace, **PLAIN_STEPS, optimizer__lr=0.1, steps=3, eval_every=3, batch__sequences=5)
    cases = {"logits": ({}, 3), "relations": (RELATIONS, 3), "relations-2": (RELATIONS, 2)}
    jobs = [
        {"flags": workspace.flags(name, **settings | more, deepspeed=engine_json(stage, gradient_accumulation_steps=3))}
        for name, (more, stage) in cases.items()
    ]
    train_on_two_ranks(workspace.folder, jobs)
    for name, (more, _) in cases.items():
        workspace.train(f"{name}-alone", **settings | more)
        for key in ("loss", "grad_norm", "eval_loss"):
            assert workspace.series(name, key) == pytest.approx(workspace.series(f"{name}-alone", key), rel=1e-4)
        torch.testing.assert_close(workspace.weights(name), workspace.weights(f"{name}-alone"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("more", [{}, RELATIONS])
def test_half_precision_stays_close(workspace, more):
    settings = taught(workspace, steps=2, **more)
    workspace.train(**settings)
    for stage in (0, 1):
        workspace.train(f"half-{stage}", **settings, deepspeed=engine_json(stage, "bf16"))
        assert workspace.series(f"half-{stage}") == pytest.approx(workspace.series(), rel=0.02)


@pytest.mark.parametrize(("family", "layers"), [("bert", [1, 3]), ("modernbert", [0, 2])])
def test_a_student_starts_from_the_teachers_layers(workspace, family, layers):
    settings = taught(workspace, family, **LOADED, model__layers=layers, optimizer__lr=0, steps=2)
    settings["model__name"] = teacher = settings["teacher__name"]
    workspace.train(callbacks=[StopAfter(1)], **settings)
    student, whole = map(MASKED_LM.from_pretrained, (workspace.train(**settings).output / "model", teacher))
    stack = "bert.encoder.layer" if family == "bert" else "model.layers"
    whole.set_submodule(stack, torch.nn.ModuleList(whole.get_submodule(stack)[layer] for layer in layers))
    torch.testing.assert_close(student.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_run_teaches_and_a_later_phase_goes_on_without_it(workspace):
    teacher = workspace.train("teacher").output
    phases = [{"name": "taught", "steps": 2, "objective": {"name": "distill"}}, {"name": "alone", "steps": 2}]
    workspace.train(teacher__name=teacher, tokenizer__name=None, steps=None, phases=phases)
    assert ["distill_loss" in line for line in workspace.lines()] == [True, True, False, False]


def test_a_plan_counts_the_teacher(workspace):
    alone, beside = (pretrain.plan(workspace.experiment(**more)) for more in ({}, taught(workspace)))
    assert beside["parameters"] == alone["parameters"]
    assert beside["flops_per_token"] > 2 * alone["flops_per_token"] and beside["memory_bytes"] > alone["memory_bytes"]


def test_mistakes_are_refused(workspace):
    settings, folder = taught(workspace), workspace.folder
    (other := folder / "other.txt").write_text("\n".join([*PIECES[:5], *PIECES[:4:-1]]))
    modern = {"model__name": write_encoder(folder / "modern", "modernbert", MASKED_LM, num_hidden_layers=4)} | LOADED
    for more, message in (
        ({"teacher__name": None}, "from which model"),
        ({"objective__name": "mlm"}, "mlm has no teacher"),
        ({"teacher__name": "bert-tiny"}, "teacher.name: bert-tiny is an architecture"),
        ({"teacher__name": write_encoder(folder / "bare")}, "teacher.name: .* has no trained head"),
        ({"teacher__name": write_encoder(folder / "short", max_position_embeddings=9)}, "teacher has 9 positions"),
        ({"tokenizer__name": other}, "other tokens than that of the teacher"),
        ({"teacher__layer": 1}, "no effect unless relations"),
        (RELATIONS | {"teacher__layer": 4}, "the teacher has 4 layers"),
        (RELATIONS | {"objective__relation_heads": 3}, "It must divide 16"),
        (RELATIONS | {"objective__mask_rate": 0.3}, "no effect with objective.distillation: relations"),
        (RELATIONS | {"model__name": "albert-tiny"}, "queries, keys and values of albert"),
        ({"model__layers": [0]}, "not of a preset"),
        (modern | {"model__layers": [0, 4]}, "the model has 4 layers"),
        (modern | {"model__layers": [0, 3]}, "pattern of global and local layers"),
        (modern | {"model__layers": [3]}, "which has other weights"),
        (modern | {"model__layers": [1, 0]}, "ascending order"),
    ):
        with pytest.raises(UserError, match=message):
            workspace.train(**settings | more)
        assert not (folder / "run").exists()
