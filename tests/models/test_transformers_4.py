"""An export computes what the model in training did, under transformers 5 and under 4.57."""

import pytest
import torch
import transformers

from pretrain import UserError
from pretrain.models.building import ModelSource, build_model
from pretrain.models.exporting import untrained_tensors, write_model
from pretrain.models.presets import PRESETS
from pretrain.objectives import OBJECTIVES
from tests.models import outputs_of_version_4
from tests.models.outputs_of_version_4 import outputs
from tests.support.objectives import small
from tests.support.transformers_4 import run_with_transformers_4

pytestmark = pytest.mark.slow

IDS = [list(range(5, 25))]
TINY = [name for name in PRESETS if name.endswith("tiny")]
ROPE = {"global_rope_theta": 50.0, "local_rope_theta": 7.0, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
LAYERS = {"layer_types": ["full_attention"] * 2}
VARIANTS = {
    **{preset: (preset, {}) for preset in TINY},
    **{f"{preset}-untied": (preset, {"tie_word_embeddings": False}) for preset in TINY},
    "rope": ("modernbert-tiny", ROPE),
    "all-global": ("modernbert-tiny", LAYERS),
    "gated": ("t5-tiny", {"feed_forward_proj": "gated-gelu"}),
    "two-vocabularies": ("marian-tiny", {"share_encoder_decoder_embeddings": False}),
}


def trained_models(preset, overrides):
    """A model for each head that an objective can train, with no weight left at its initial value."""
    config = ModelSource.find(preset).config(small(preset) | {"vocab_size": 40, "pad_token_id": 1} | overrides, None)
    for name in ("decoder_start_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"):
        setattr(config, name, 2)
    config.decoder_vocab_size = 40
    classes = set()
    for objective in OBJECTIVES.values():
        try:
            classes.add(objective.head_class.model_class(config))
        except UserError:
            continue
    for model_class in sorted(classes, key=str):
        model = build_model(model_class, config, seed=0)
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data += 0.3 * torch.randn_like(parameter)
        yield model


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, expected = tmp_path_factory.mktemp("exports"), {}
    for variant, (preset, overrides) in VARIANTS.items():
        for model in trained_models(preset, overrides):
            if overrides and type(model).__name__.endswith(("Classification", "QuestionAnswering")):
                continue
            folder = root / variant / type(model).__name__
            weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
            write_model(folder, type(model), model.config, weights | untrained_tensors(model), None)
            expected[folder] = outputs(model, IDS)
    request = {"folders": list(map(str, expected)), "ids": IDS}
    return expected, run_with_transformers_4(outputs_of_version_4.__file__, request)


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_versions_compute_what_training_did(exported, variant):
    expected, of_version_4 = exported
    folders = [folder for folder in expected if folder.parent.name == variant]
    assert folders
    for folder in folders:
        close = pytest.approx(expected[folder], abs=1e-4)
        assert outputs(getattr(transformers, folder.name).from_pretrained(folder), IDS) == close, folder.name
        assert of_version_4[str(folder)] == {"outputs": close, "missing": []}, folder.name
