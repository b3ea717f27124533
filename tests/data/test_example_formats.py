import gzip
import json
import os
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest

import pretrain
from pretrain import UserError
from tests.support.corpora import EXAMPLE_FILES, documents_of, make_pairs, records, write_file
from tests.support.reference import train_plainly
from tests.support.stages import data_of
from tests.support.workspace import PIECES

pytestmark = pytest.mark.slow

PAIRS = make_pairs()
SAMPLES = """epochs/epoch_0.json epochs/epoch_1.json gluon/part-000.npz gluon/py2-uncompressed.npz ofrecord/part-0
    ofrecord/part-1 tfrecord/tf_examples.tfrecord hdf5/books_training_0.hdf5""".split()
UER_SAMPLES = [
    f"{layout}/{name}.pt"
    for layout in ("current", "old")
    for name in ("bert", "bert_dynamic", "mlm", "mlm_dynamic", "mlm_full_sentences")
]


def example_file(workspace, name="a.tfrecord", pairs=PAIRS):
    return write_file(workspace.folder / "examples" / name, EXAMPLE_FILES[name](pairs))


def built(workspace, epoch=0, **settings):
    examples = data_of(workspace.experiment(data__holdout=0, **settings)).train_examples
    return [examples.build(index, epoch) for index in range(len(examples))]


def as_lists(example):
    masked = [field.tolist() for field in example.targets["mlm"]]
    return [example.input_ids.tolist(), *masked, example.second_segment, example.targets["nsp"].labels[0]]


@pytest.mark.parametrize("name", EXAMPLE_FILES)
def test_examples_are_recognized_without_an_ending_and_reach_the_model_unchanged(workspace, name):
    path = write_file(workspace.folder / "nameless", EXAMPLE_FILES[name](PAIRS))
    assert list(map(as_lists, built(workspace, data__train=path, objective__name="bert"))) == PAIRS


@pytest.mark.parametrize("name", ["a.tfrecord", "part-0", "epoch_0.json", "dataset.pt"])
def test_streamed_examples_may_be_compressed(tmp_path, name):
    assert records(write_file(tmp_path / f"{name}.gz", gzip.compress(EXAMPLE_FILES[name](PAIRS)))) == PAIRS


@pytest.mark.parametrize("objective", ["mlm", "bert"])
def test_examples_train_as_a_stock_model_does_on_them_padded(workspace, objective):
    settings = {"data__train": example_file(workspace), "objective__name": objective, "steps": 3, "schedule__warmup": 0}
    workspace.train(**settings)
    assert workspace.series() == pytest.approx(train_plainly(workspace.experiment(**settings)).losses, abs=1e-5)


def test_fresh_masks_hide_other_tokens_of_the_same_text(workspace):
    def original(example):
        ids = example.input_ids.copy()
        ids[example.targets["mlm"].positions] = example.targets["mlm"].labels
        return ids.tolist()

    path = example_file(workspace)
    stored, again, *fresh = (
        built(workspace, epoch, data__train=path, objective__masks=masks)
        for masks in ("stored", "fresh")
        for epoch in range(2)
    )
    shown = [[example.input_ids.tolist() for example in epoch] for epoch in (stored, again, *fresh)]
    assert shown[0] == shown[1] != shown[2] != shown[3]
    assert all(list(map(original, epoch)) == list(map(original, stored)) for epoch in fresh)


def test_epoch_n_reads_file_n_modulo_their_number(workspace):
    files = [make_pairs(count, seed=count) for count in (5, 3, 4, 2, 2, 2, 2, 2, 2, 2, 6)]
    for number, pairs in enumerate(files):
        write_file(workspace.folder / f"e/epoch_{number}.json", EXAMPLE_FILES["epoch_0.json"](pairs))
        metrics = {"num_training_examples": len(pairs), "max_seq_len": 24}
        write_file(workspace.folder / f"e/epoch_{number}_metrics.json", json.dumps(metrics))
    settings = {"data__train": workspace.folder / "e", "data__holdout": 0, "objective__name": "bert"}
    store = pretrain.prepare(workspace.experiment(**settings)).stores
    for train in (settings["data__train"], store):
        data, position = data_of(workspace.experiment(**settings | {"data__train": train})), 0
        for pairs in files * 2:
            seen = [data.train_examples.build(*data.order.at(position + offset)) for offset in range(len(pairs))]
            assert sorted(map(as_lists, seen)) == sorted(pairs)
            position += len(pairs)
    result = workspace.train(**settings, steps=None, epochs=2)
    assert result.tokens == sum(len(pair[0]) for pair in files[0] + files[1])
    assert workspace.series(key="epoch") == [2]
    write_file(workspace.folder / "e/epoch_1.json", EXAMPLE_FILES["epoch_0.json"](files[1][:2]))
    with pytest.raises(UserError, match=r"epoch_1.json ends after line 2, but .* counts 3"):
        pretrain.prepare(workspace.experiment(**settings))


@pytest.mark.parametrize(
    "theirs",
    [
        ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *PIECES[9:], *PIECES[5:9]],
        ["[PAD]", *PIECES[5:], "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        ["[PAD]", *PIECES[5:], "[UNK]", "[SEP]", "[MASK]", "[CLS]"],
    ],
    ids=["swapped to the front", "source order", "appended in another order"],
)
def test_gluon_ids_become_the_tokenizers(tmp_path, theirs):
    ours = ["[PAD]", *PIECES[5:], "[UNK]", "[CLS]", "[SEP]", "[MASK]"]

    def renumbered(pieces):
        def of(ids):
            return [pieces.index(PIECES[token]) for token in ids]

        return [[of(ids), positions, of(labels), *rest] for ids, positions, labels, *rest in PAIRS]

    path = write_file(tmp_path / "a.npz", EXAMPLE_FILES["a.npz"](renumbered(theirs)))
    assert records(path, pieces=ours) == renumbered(ours)


@pytest.mark.parametrize("objective", ["mlm", "bert"])
def test_arrays_of_word_pieces_are_documents(workspace, objective):
    pieces = [text.split() for text in workspace.documents]
    path = write_file(workspace.folder / "mix_tokens", json.dumps([{"tokens": one} for one in pieces]))
    settings = {"data__train": path, "objective__name": objective}
    corpus = data_of(workspace.experiment(**settings)).whole
    assert documents_of(corpus) == [[PIECES.index(piece) for piece in one] for one in pieces]
    assert workspace.train(**settings, steps=1).finished


def changed(field, value):
    return [*PAIRS[:3], [value if number == field else old for number, old in enumerate(PAIRS[3])]]


@pytest.mark.parametrize(
    ("name", "pairs", "settings", "message"),
    [
        (
            "a.tfrecord",
            changed(2, [5, 30_000]),
            {},
            r"(?s)byte [\d,]+: id 30,000 does not fit .* of 96.*tokenizer.name",
        ),
        ("a.hdf5", changed(1, [1, 23]), {}, "row 4: masked positions that do not fit"),
        ("a.npz", changed(4, 7), {}, "example 4: a sentence label"),
        ("part-0", [[[9, *pair[0][1:]], *pair[1:]] for pair in PAIRS], {}, "start with id 9, but .* id 2"),
        ("dataset.pt", PAIRS, {"objective__name": "mlm"}, "(?s)byte 0: not an example of UER's mlm.*objective.name"),
        ("a.hdf5", PAIRS, {"data__max_length": 8}, r"Set data.max_length: \d+"),
        ("a.npz", PAIRS, {"tokenizer__name": None}, "(?s)does not name its vocabulary.*tokenizer.name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_examples_that_do_not_fit_are_refused_before_training(workspace, name, pairs, settings, message):
    with pytest.raises(UserError, match=message):
        workspace.train(**{"data__train": example_file(workspace, name, pairs), "objective__name": "bert"} | settings)
    assert not (workspace.folder / "run").exists()


def test_text_and_examples_mix_by_weight_only(workspace):
    both = [str(workspace.corpus), str(example_file(workspace))]
    with pytest.raises(UserError, match=r"data\.weights"):
        workspace.train(data__train=both)
    assert workspace.train(data__train=both, data__weights=[1, 1], steps=1, eval_every=1).eval_loss > 0


def test_a_record_that_fails_its_checksum_is_named_or_skipped(tmp_path):
    content, first = bytearray(EXAMPLE_FILES["a.tfrecord"](PAIRS)), len(EXAMPLE_FILES["a.tfrecord"](PAIRS[:1]))
    content[first + 40] ^= 1
    path = write_file(tmp_path / "a.tfrecord", bytes(content))
    with pytest.raises(UserError, match=f"byte {first}: the record fails its checksum"):
        records(path)
    assert records(path, skip_bad_records=True) == [PAIRS[0], *PAIRS[2:]]


def test_pickles_in_users_files_run_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "a.npz", input_ids=np.array([Code()], object))
    for path in (tmp_path / "a.npz", write_file(tmp_path / "dataset.pt", pickle.dumps(Code()))):
        with pytest.raises(UserError, match="mkdir', which could run code"):
            records(path)
    assert not (tmp_path / "ran").exists()


def test_an_hdf5_file_reads_no_other_file(workspace):
    path, other = example_file(workspace, "a.hdf5"), write_file(workspace.folder / "other", bytes(4096))
    with h5py.File(path, "r+") as file:
        del file["segment_ids"]
        file.create_dataset("segment_ids", (len(PAIRS), 24), np.int8, external=str(other))
    with pytest.raises(UserError, match="segment_ids: not integers stored within the file"):
        records(path)


def totals(examples):
    found = Counter(records=len(examples), longest=max(len(example.input_ids) for example in examples))
    for example in examples:
        ids, (positions, labels) = example.input_ids, example.targets["mlm"]
        found.update(tokens=len(ids), ids=ids.sum(), predictions=len(labels), labels=labels.sum())
        found.update(positions=positions.sum(), second=len(ids) - (example.second_segment or len(ids)))
        found.update(random=example.targets["nsp"].labels[0] if "nsp" in example.targets else 0)
    return found


@pytest.mark.parametrize("name", SAMPLES)
def test_real_files_give_their_answers_and_train(workspace, shared, name):
    answers = json.loads((shared / "samples/answers.json").read_text())
    assert sorted(answers) == sorted(SAMPLES)
    answer = answers[name]
    settings = {"data__train": shared / "samples" / name, "tokenizer__name": shared / "samples/tfrecord/vocab.txt"}
    settings |= {"objective__name": "bert", "data__max_length": 128}
    assert totals(built(workspace, **settings)) == {
        "records": answer["records"],
        "longest": answer["longest"],
        "tokens": answer["real_tokens"],
        "ids": answer.get("input_id_sum_google_order", answer["input_id_sum"]),
        "predictions": answer["predictions"],
        "labels": answer.get("label_id_sum_google_order", answer["label_id_sum"]),
        "positions": answer["position_sum"],
        "second": answer["segment_1_tokens"],
        "random": answer["next_sentence_label_1"],
    }
    workspace.train(**settings, steps=4, batch__sequences=4, optimizer__lr=0.03)
    assert workspace.series()[-1] < workspace.series()[0]


@pytest.mark.parametrize("name", UER_SAMPLES)
def test_real_uer_files_give_their_answers_and_train(workspace, shared, name):
    answer = Counter(json.loads((shared / "samples/uer/answers.json").read_text())["files"][name])
    settings = {"data__train": shared / "samples/uer" / name, "tokenizer__name": shared / "samples/uer/vocab.txt"}
    settings |= {"objective__name": answer["processor"], "data__max_length": 64}
    prepared = pretrain.prepare(workspace.experiment(**settings))
    assert (prepared.records + prepared.dropped, prepared.dropped) == (answer["records"], answer["all_padding_records"])
    assert (prepared.tokens, prepared.predictions) == (answer["real_tokens"], answer["predictions"])
    # A file for dynamic masking is masked on its way to the model, unless the mask rate is 0.
    found = totals(built(workspace, **settings, objective__mask_rate=0))
    expected = [answer[key] for key in ("sum_ids", "sum_target_ids", "sum_labels", "segment_b_tokens")]
    assert [found[key] for key in ("ids", "labels", "random", "second")] == expected
    workspace.train(**settings, steps=8, optimizer__lr=0.03)
    assert workspace.series()[-1] < workspace.series()[0]
