import json
import math
import re

import pytest
import torch
import transformers

from pretrain import UserError
from pretrain.commands import dispatch
from pretrain.evaluation.text_samples import PIECE_BYTES, sample_pieces
from tests.support.labelled import write_labelled
from tests.support.pairs import write_pairs
from tests.support.processes import Job
from tests.support.reference import padded
from tests.support.stages import data_of
from tests.support.workspace import PIECES, SHAPE, engine_json, make_documents, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(module_workspace):
    settings = {"objective__name": "bert", "objective__mask_rate": 0.4, "data__holdout": 0.2, "eval_every": 3}
    module_workspace.train(**settings, checkpoint__every=3, model__overrides=SHAPE)
    return module_workspace


def evaluate(capsys, workspace, model, *flags):
    capsys.readouterr()
    assert dispatch(["evaluate", str(model), "--json", f"--data.cache={workspace.folder}/cache", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def stock_folder(folder, model_class=transformers.BertForMaskedLM):
    pieces = {piece: number for number, piece in enumerate([*PIECES, "##s", "##ed"])}
    transformers.BertTokenizer(pieces, do_lower_case=True).save_pretrained(folder)
    torch.manual_seed(0)
    model = model_class(transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.5, **SHAPE))
    model.save_pretrained(folder)
    return model.eval(), pieces


def test_a_run_and_its_checkpoint_get_the_metrics_that_the_run_logged(trained, capsys):
    for name, line in zip(["run/checkpoints/step-3", "run"], trained.lines(having="eval_loss")[1:], strict=True):
        # As the run's own experiment file might, these say how it began. They must change nothing.
        began = [f"--start.checkpoint={trained.folder}/run/checkpoints/step-3", "--tokenizer.learn_words=2"]
        metrics = evaluate(capsys, trained, trained.folder / name, "--sample_bytes=100", *began)
        for key in ("loss", "accuracy", "mlm_loss", "nsp_accuracy"):
            assert metrics[key] == pytest.approx(line[f"eval_{key}"], abs=1e-6)
        assert 1 < metrics["pseudo_perplexity"] < 2 * len(PIECES)
        assert "bits_per_byte" not in metrics


@torch.no_grad()
def test_a_stock_models_metrics_are_those_worked_out_by_hand(workspace, capsys):
    model, pieces = stock_folder(workspace.folder / "stock")
    texts = {"Ban bats den.": "ban bat ##s den .", "kit été kinseds": "kit [UNK] kin ##s ##ed ##s"}
    write_jsonl(workspace.corpus, texts)
    metrics = evaluate(capsys, workspace, workspace.folder / "stock", f"--data.eval={workspace.corpus}")

    def loss(tokens, at, hides_word):
        shown = ["[CLS]", *tokens[:at], "[MASK]", *tokens[at + 1 :], "[SEP]"]
        for later in range(at + 2, len(shown)):
            if not (hides_word and shown[later].startswith("##")):
                break
            shown[later] = "[MASK]"
        logits = model(torch.tensor([[pieces[token] for token in shown]])).logits[0, at + 1]
        return -logits.log_softmax(-1)[pieces[tokens[at]]].item()

    places = [(row, at) for row in map(str.split, texts.values()) for at in range(len(row)) if row[at] != "[UNK]"]
    size, unknown, capitals = len("".join(texts).encode()), len("été".encode()), 1
    bits = sum(loss(*place, True) for place in places) / math.log(2) + 8 * (unknown + capitals)
    settings = {"tokenizer__name": workspace.folder / "stock", "data__eval": workspace.corpus}
    settings["data__train"] = write_jsonl(workspace.folder / "other.jsonl", ["something else"])
    validation = data_of(workspace.experiment(**settings)).eval_sets[""]
    batch = padded([validation.build(index, 0) for index in range(len(validation))], 0)
    output, has_label = model(**batch), batch["labels"] >= 0
    assert metrics == pytest.approx(
        {
            "loss": output.loss.item(),
            "accuracy": (output.logits.argmax(-1) == batch["labels"])[has_label].float().mean().item(),
            "predictions": has_label.sum().item(),
            "pseudo_perplexity": math.exp(sum(loss(*place, False) for place in places) / len(places)),
            "bits_per_byte": bits / size,
            "unknown_share": unknown / size,
            "altered_share": capitals / size,
            "sample_bytes": size,
        },
        rel=1e-5,
    )


def test_the_sample_is_whole_pieces_of_the_text_whatever_its_order():
    texts = [*make_documents(), "中文" * 200]
    everything = sample_pieces(texts, 10**6)
    assert sorted("".join(everything).replace(" ", "")) == sorted("".join("".join(texts).split()))
    assert max(len(piece.encode()) for piece in everything) <= PIECE_BYTES
    sample = sample_pieces(texts, 1000)
    assert sample == sample_pieces(texts[::-1], 1000)
    assert 1000 <= len("".join(sample).encode()) < 1000 + PIECE_BYTES


def test_what_cannot_be_scored_is_refused(workspace, trained, capsys):
    stock_folder(workspace.folder / "bare", transformers.BertModel)
    text = f"--data.eval={workspace.corpus}"
    for model, flags, message in [
        (workspace.folder / "bare", [text], "no head for mlm: cls.predictions.* would be random"),
        (trained.folder / "run/checkpoints/step-3", [text, "--objective.name=cls"], "no head for cls"),
        (workspace.folder / "bare", [], "no text to score"),
        (trained.folder / "run", ["--data.holdout=0.5"], "may have seen this split"),
        ("bert-tiny", [text], "without weights"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(capsys, workspace, model, *flags)


def test_a_runs_own_settings_import_no_code(tmp_path):
    (tmp_path / "run.json").touch()
    (tmp_path / "config.yaml").write_text("objective: {name: brought.Along}")
    with pytest.raises(UserError, match="If you trust it"):
        dispatch(["evaluate", str(tmp_path)])


@pytest.mark.integration
def test_two_ranks_give_the_metrics_of_one(workspace, trained, capsys):
    tagged, probe = workspace.folder / "tagged.jsonl", workspace.folder / "probe.jsonl"
    write_labelled(tagged, "tagging")
    write_labelled(probe, "cls")
    sets = {"many": str(workspace.corpus), "one": str(write_jsonl(workspace.folder / "one.jsonl", ["ban bat den"]))}
    common = ["--json", f"--data.cache={workspace.folder}/cache"]
    scoring = ["evaluate", str(trained.folder / "run"), f"--data.eval={json.dumps(sets)}", "--sample_bytes=300"]
    scoring += [f"--minimal_pairs={write_pairs(workspace.folder / 'pairs.jsonl', 150)}"]
    tuning = ["finetune", str(trained.folder / "run"), f"--data.train={tagged}", f"--data.probe={probe}", "--seeds=2"]
    tuning += ["--steps=3", "--optimizer.lr=1e-2", "--model.overrides.hidden_dropout_prob=0"]
    tuning += ["--model.overrides.attention_probs_dropout_prob=0"]
    for words, key in ((scoring, "sets"), (tuning, "seeds")):
        engine = f"--deepspeed={json.dumps(engine_json(3))}"
        job = Job(workspace.folder, [*words, *common, engine, f"--output={workspace.folder}/two"], ranks=2)
        assert job.statuses() == [0, 0], job.output
        capsys.readouterr()
        dispatch([*words, *common, "--deepspeed={}", f"--output={workspace.folder}/one"])
        alone, (together,) = json.loads(capsys.readouterr().out), re.findall(r"(?m)^\{.*", job.output)
        assert json.loads(together)[key] == {name: pytest.approx(one, rel=1e-4) for name, one in alone[key].items()}
        assert key != "sets" or json.loads(together)["minimal_pairs"] == alone["minimal_pairs"]
    assert workspace.series("two/seed-1", "probe_accuracy") == workspace.series("one/seed-1", "probe_accuracy")
