import pytest
import torch
import transformers

from pretrain import UserError
from pretrain.models.adapting import deep_init
from pretrain.models.building import ModelSource
from pretrain.models.presets import PRESETS
from pretrain.tokenization.added_words import extend_tokenizer
from tests.support.objectives import small
from tests.support.workspace import PIECES, SHAPE, StopAfter, write_jsonl

pytestmark = pytest.mark.slow

WORDS = "bert.embeddings.word_embeddings.weight"


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.endswith("tiny")])
def test_deep_init_scales_the_two_output_projections_of_each_layer(preset):
    model = transformers.AutoModel.from_config(
        ModelSource.find(preset).config(small(preset) | {"vocab_size": 60000}, None)
    )
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    deep_init(model)
    changed = [name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])]
    expected = 10 if model.config.is_encoder_decoder else {"albert": 2, "modernbert": 0, "gpt2": 0}.get(preset[:-5], 4)
    assert len(changed) == expected
    assert all(torch.equal(model.get_parameter(name), before[name] / 2) for name in changed)


@pytest.mark.parametrize("tied", [True, False])
def test_a_trained_model_takes_new_words(workspace, capsys, tied):
    workspace.vocabulary.write_text("\n".join([*PIECES, "##den", "##kit"]))
    first = workspace.train("first", model__overrides=SHAPE | {"tie_word_embeddings": tied}).output / "model"
    write_jsonl(workspace.corpus, ["Banden bankitden ban bandenkit . bankitden batkit"] * 20 + ["letden"])
    (workspace.folder / "words.txt").write_text("Banden\r\nban\r\n\r\n", encoding="utf-16")
    settings = {"model__name": first, "model__overrides": {}, "tokenizer__name": None, "optimizer__lr": 0}
    settings |= {"tokenizer__add_words": workspace.folder / "words.txt", "tokenizer__learn_words": 1}
    workspace.train(callbacks=[StopAfter(2)], **settings)
    folder = workspace.train(**settings).output / "model"
    old, new = map(transformers.AutoTokenizer.from_pretrained, (first, folder))
    assert new.get_vocab() == old.get_vocab() | {"banden": len(old), "bankitden": len(old) + 1}
    assert new.tokenize("BANDEN, bandenkit") == ["banden", "[UNK]", "ban", "##den", "##kit"]
    assert f"{100 * 20 * 5 / (20 * 15 + 2):.1f}% shorter" in capsys.readouterr().out
    before, after = map(transformers.AutoModelForMaskedLM.from_pretrained, (first, folder))
    pieces = old.convert_tokens_to_ids(["ban", "##kit", "##den"])
    for name in (WORDS, "cls.predictions.decoder.weight", "cls.predictions.decoder.bias"):
        assert torch.equal(after.get_parameter(name)[: len(old)], before.get_parameter(name))
        torch.testing.assert_close(after.get_parameter(name)[-1], before.get_parameter(name)[pieces].mean(0))


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
def test_new_words_change_no_other_word(tmp_path, name):
    old = transformers.AutoTokenizer.from_pretrained(name)
    growth = extend_tokenizer(transformers.AutoTokenizer.from_pretrained(name), ["pneumothorax", "atelect"], 0, [])
    growth.tokenizer.save_pretrained(tmp_path)
    new = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert new.get_vocab().items() > old.get_vocab().items()
    others = f"No hydropneumothorax, pneumothoraxes or atelectasis; {old.mask_token} unbelievable."
    assert new(others)["input_ids"] == old(others)["input_ids"]
    ids = new("a pneumothorax, then")["input_ids"]
    assert ids[2] == len(old)
    assert [*ids[:2], *growth.original_ids[len(old)], *ids[3:]] == old("a pneumothorax, then")["input_ids"]


@pytest.mark.parametrize("source", ["model", "checkpoints/step-6"])
@pytest.mark.parametrize(("preset", "reserved"), [("bert-tiny", 0), ("roberta-tiny", 1)])
def test_a_position_table_grows_by_repeating(workspace, source, preset, reserved):
    first = workspace.train("first", model__name=preset, model__overrides=SHAPE | {"max_position_embeddings": 26})
    settings = {"model__name": first.output / source, "data__max_length": 60, "optimizer__lr": 0}
    with pytest.raises(UserError, match="raise max_position_embeddings"):
        workspace.train(**settings, model__overrides={})
    workspace.train(**settings, model__overrides={"max_position_embeddings": 62})
    old, new = (
        next(w for key, w in workspace.weights(run).items() if "position_emb" in key) for run in ("first", "run")
    )
    assert torch.equal(new, torch.cat([old, old[reserved:], old[reserved : 2 * reserved + 10]]))


def test_a_loaded_head_is_untied_from_the_embeddings_that_it_had(workspace):
    first = workspace.train("first", eval_every=6)
    settings = {"model__name": first.output / "model", "model__overrides": {"tie_word_embeddings": False}}
    assert workspace.train(**settings, optimizer__lr=0, eval_every=6).eval_loss == pytest.approx(first.eval_loss)
    assert "cls.predictions.decoder.weight" in workspace.weights()
