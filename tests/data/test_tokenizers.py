import json
import logging
import pydoc_data.topics

import pytest
import sentencepiece
import tokenizers
import transformers

import pretrain
from pretrain import UserError
from pretrain.data.store.shard import TARGET
from pretrain.main import main
from pretrain.tokenization.tokenizer import Vocabulary, corpus_encoder, load_tokenizer
from tests.support.corpora import documents_of, write_file
from tests.support.stages import data_of
from tests.support.workspace import PIECES, SPECIAL, StopAfter, write_jsonl

PROSE = [" ".join(text.split()) for text in list(pydoc_data.topics.topics.values())[:12]]
KINDS = ["wordpiece", "bpe", "unigram", "char", "space"]


def stored(workspace, texts, **settings):
    corpus = write_jsonl(workspace.folder / "texts.jsonl", texts)
    return documents_of(data_of(workspace.experiment(data__train=corpus, **settings)).whole)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_model_gives_its_own_ids(workspace, kind):
    prefix = workspace.folder / "spiece"
    sentences = (sentence for text in PROSE for sentence in text.split(". "))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=prefix, vocab_size=300, model_type=kind, minloglevel=2
    )
    # A row of stars can be cut in several ways of exactly one score, and each library picks a different one.
    texts = [text[:300].replace("*", "") for text in PROSE] + ["ﬁne </s> <unk> [MASK] 中文"]
    expected = sentencepiece.SentencePieceProcessor(f"{prefix}.model").encode(texts)
    assert stored(workspace, texts, tokenizer__name=f"{prefix}.model") == expected
    vocabulary = Vocabulary.of(load_tokenizer(f"{prefix}.model"))
    assert (vocabulary.cls_id, vocabulary.sep_id, vocabulary.pad_id, vocabulary.mask_id) == (1, 2, 300, 301)


@pytest.mark.parametrize("name", ["", "vocab.json", "merges.txt", "../whole/tokenizer.json", "../uer"])
def test_bpe_files_give_what_robertas_class_gives(workspace, name):
    trainer, folder = tokenizers.ByteLevelBPETokenizer(), workspace.folder / "bpe"
    trainer.train_from_iterator(
        PROSE, 400, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"], show_progress=False
    )
    folder.mkdir()
    files = trainer.save_model(str(folder))
    write_file(workspace.folder / "whole/tokenizer.json", trainer.to_str())
    write_file(workspace.folder / "uer/vocab.txt", "\n".join(map(trainer.id_to_token, range(400))))
    write_file(workspace.folder / "uer/merges.txt", (folder / "merges.txt").read_bytes())
    stock, texts = transformers.RobertaTokenizer(*files), [*PROSE[:3], "Žlutý <mask>\n中文"]
    expected = stock(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert stored(workspace, texts, tokenizer__name=folder / name) == expected
    assert load_tokenizer(str(folder / name))("a <s>")["input_ids"] == stock("a <s>")["input_ids"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("char", "a b 中 a [UNK] [UNK]"), ("space", "ab [UNK] [UNK]"), ("wordpiece", "ab 中 a [UNK] [UNK]")],
)
def test_a_vocabulary_splits_by_its_kind(workspace, kind, expected):
    pieces = [*SPECIAL, "a", "b", "ab", "中"]
    path = write_file(workspace.folder / "units.txt", "\n".join(pieces))
    (ids,) = stored(workspace, ["AB 中a,\n?"], tokenizer__name=path, tokenizer__kind=kind)
    assert [pieces[token] for token in ids] == expected.split()


def test_gluons_vocabulary_file_loads(tmp_path):
    path = write_file(tmp_path / "a.vocab", json.dumps({"idx_to_token": PIECES[::-1]}))
    assert load_tokenizer(str(path)).convert_ids_to_tokens(range(len(PIECES))) == PIECES[::-1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_trains_one_vocabulary_that_stock_transformers_loads(workspace, kind):
    texts = [*PROSE, *["[MASK] [SEP] [UNK]"] * 50]
    corpus = write_jsonl(workspace.folder / "prose.jsonl", texts)
    trained = []
    for turn in "ab":
        flags = [f"--data.train={corpus}", f"--data.cache={workspace.folder}/cache-{turn}", f"--tokenizer.kind={kind}"]
        assert main(["tokenizer", *flags, "--tokenizer.vocab_size=400", f"--to={workspace.folder / turn}"]) == 0
        trained.append(transformers.AutoTokenizer.from_pretrained(workspace.folder / turn))
    first = trained[0]
    assert first.backend_tokenizer.to_str() == trained[1].backend_tokenizer.to_str()
    assert 50 < len(first) <= 400
    ids = first("the class of an object")["input_ids"]
    assert first.decode(ids).replace(" ", "") == "[CLS]theclassofanobject[SEP]"
    as_text = corpus_encoder(first)[0].encode("a [MASK] [SEP] b").ids
    assert not {first.mask_token_id, first.sep_token_id} & set(as_text)
    assert main(["tokenizer", *flags, f"--to={workspace.folder / 'a'}"]) == 2


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_a_run_with_a_trained_tokenizer_resumes_and_exports_it(workspace, kind):
    settings = {"tokenizer__name": None, "tokenizer__kind": kind, "tokenizer__vocab_size": 280, "steps": 2}
    workspace.train(callbacks=[StopAfter(1)], **settings)
    assert workspace.train(**settings).finished
    exported = transformers.AutoTokenizer.from_pretrained(workspace.folder / "run/model")
    expected = exported(workspace.documents, add_special_tokens=False)["input_ids"]
    assert documents_of(data_of(workspace.experiment(**settings)).whole) == expected


@pytest.mark.integration
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"])
def test_special_tokens_in_text_stay_text_for_hub_tokenizers(name):
    tokenizer = load_tokenizer(name)
    encoder, text = corpus_encoder(tokenizer)[0], "a </s> b <mask> c <s><pad>"
    assert not set(encoder.encode(text).ids) & set(tokenizer.all_special_ids)
    assert tokenizer.decode(encoder.encode(text).ids) == text
    assert encoder.encode(PROSE[0]).ids == tokenizer(PROSE[0], add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.model", b"not a model", "cannot load"),
        ("tokenizer.json", '{"model": {"type": "BPE"', "cannot load"),
        ("vocab.json", '{"a": 0}', "needs merges.txt"),
        ("words.txt", "a\nb", r"(?s)no line for \[PAD\].*tokenizer.kind"),
    ],
)
def test_a_broken_tokenizer_file_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(write_file(tmp_path / name, content)))


def test_a_translation_is_stored_beside_its_text_with_its_own_tokenizer(workspace):
    rows = "en\tde\nban bat\tzwei eins\n\u200b\tdrei\nden\teins\n"
    target = write_file(workspace.folder / "de.txt", "\n".join([*SPECIAL, "eins", "zwei", "drei"]))
    settings = {"data__text_column": "en", "data__target_column": "de", "tokenizer__target": target}
    experiment = workspace.experiment(data__train=write_file(workspace.folder / "a.tsv", rows), **settings)
    (shard,) = data_of(experiment).whole.shards
    assert [[PIECES[token] for token in shard.record(n)] for n in range(shard.records)] == [["ban", "bat"], ["den"]]
    assert [shard.record(n, TARGET).tolist() for n in range(shard.records)] == [[6, 5], [5]]


def test_a_high_fraction_of_unknown_tokens_is_reported_every_time(workspace, caplog):
    foreign = write_jsonl(workspace.folder / "a.jsonl", ["ban xyz bat qqq"])
    with caplog.at_level(logging.WARNING):
        for train in (workspace.corpus, foreign, foreign):
            data_of(workspace.experiment(data__train=train))
    assert [message[:20] for message in caplog.messages] == ["50% of the tokens of"] * 2
    assert pretrain.prepare(workspace.experiment(data__train=foreign)).unknown_share == 0.5
