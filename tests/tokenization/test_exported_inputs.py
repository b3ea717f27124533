"""Stock transformers, 5 and 4.57, turns a text or a pair into exactly the inputs that training used."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

import pretrain
from pretrain.build.data import load_data
from pretrain.build.starting_point import find_start
from pretrain.data.readers import base
from pretrain.objectives import OBJECTIVES
from tests.support import stock_inputs
from tests.support.corpora import documents_of, write_file
from tests.support.objectives import small
from tests.support.stages import inputs_of
from tests.support.tokenizer_sources import FRAGMENTS, SPACED, UNSPACED, hard_text, write_sources
from tests.support.transformers_4 import run_with_transformers_4
from tests.support.workspace import SHAPE, Workspace

ESM = {"model_type": "esm", "vocab_size": 33, "position_embedding_type": "rotary", "token_dropout": True} | SHAPE
# The tokenizer, the objective and the family. "^" is the export of the case above, and its tokenizer.
# A target tokenizer follows ">". Another tokenizer for the family "^" replaces that export's own.
CASES = [
    ("new wordpiece", "mlm", "distilbert"),
    ("^", "cls", "^"),
    ("new wordpiece > no template", "mt", "marian"),
    ("bert > end first", "mt", "marian"),
    ("marian", "mt", "marian"),
    ("new bpe", "bert", "bert"),
    ("^", "tagging", "^"),
    ("new bpe", "lm", "gpt2"),
    ("new unigram + words", "albert", "albert"),
    ("new unigram", "t5", "t5"),
    ("new char", "electra", "electra"),
    ("new space", "regression", "deberta-v2"),
    ("vocab.txt", "cls", "roberta"),
    ("roberta", "qa", "roberta"),
    ("vocab.txt", "bilm", "bert"),
    ("merges", "words", "modernbert"),
    ("tokenizer.json", "prefixlm", "bert"),
    ("spiece.model", "gsg", "pegasus"),
    ("spiece.model", "tagging", "prenorm-bert"),
    ("bert + words", "cls_mlm", "bert"),
    ("uncased", "cls", "modernbert"),
    ("roberta", "albert", "albert"),
    ("roberta", "bart", "bart"),
    ("roberta", "prefixlm", "roberta"),
    ("new wordpiece", "mlm", "^"),
    ("gpt2 + words", "lm", "gpt2"),
    ("gpt2", "multilabel", "bert"),
    ("roberta", "contrastive", "roberta"),
    ("^", "distill", "^"),
    ("t5", "t5", "t5"),
    ("new unigram", "t5", "^"),
    ("t5", "mt", "t5"),
    ("xlm-roberta", "words", "xlm-roberta"),
    ("new bpe", "mlm", "^"),
    ("xlm-roberta + words", "mlm", "xlm-roberta"),
    ("albert + words", "tagging", "albert"),
    ("roberta", "albert", "^"),
    ("deberta-v2 + words", "mlm", "deberta-v2"),
    ("no template", "mlm", "bert"),
    ("end first", "cls", "electra"),
    ("dropout", "regression", "bert"),
    ("esm", "mlm", "esm"),
    ("^", "cls", "^"),
    ("japanese", "bert", "bert"),
    ("^", "cls", "^"),
]
HUB_CASES = [
    ("google-bert/bert-base-cased", "bert", "bert"),
    ("google-bert/bert-base-uncased", "cls", "distilbert"),
    ("FacebookAI/roberta-base", "tagging", "roberta"),
    ("FacebookAI/xlm-roberta-base", "cls", "xlm-roberta"),
    ("distilbert/distilgpt2", "lm", "gpt2"),
    ("google-t5/t5-small", "t5", "t5"),
]
RECORD_LENGTH = 24
PREFIXES = {"objective__query_prefix": "query: ", "objective__document_prefix": "passage:"}
ONE_SENTENCE = {"fragments": SPACED + UNSPACED, "gaps": [" ", "", "   ", "\t"]}


def records_and_calls(objective, rng):
    """A file's records, and the calls of the tokenizer that must give inputs of training."""
    texts = [hard_text(rng, rng.randint(1, 12)) for _ in range(24)]
    if objective in ("cls", "cls_mlm", "multilabel", "regression", "prefixlm", "mt"):
        pairs = list(zip(texts, texts[::-1], strict=True))
        pairs += [(text, "") for text in texts[:4] if objective not in ("prefixlm", "mt")]
        key = "target" if objective in ("prefixlm", "mt") else "text_pair"
        records = [{"text": a, key: b, "label": n % 2} for n, (a, b) in enumerate(pairs)]
        cut = {"truncation": True, "max_length": RECORD_LENGTH}
        return records, [{"text": a} | ({"text_pair": b} if b and objective != "mt" else {}) | cut for a, b in pairs]
    if objective == "contrastive":
        texts = [f"ban {text} den" for text in texts]
        records = [{"query": a, "positive": b, "negatives": [a]} for a, b in zip(texts, texts[::-1], strict=True)]
        cut = {"truncation": True, "max_length": RECORD_LENGTH}
        return records, [{"text": prefix + text} | cut for prefix in PREFIXES.values() for text in texts]
    if objective == "qa":
        pairs = [(f"ban {a} den", f"kit {b}") for a, b in zip(texts, texts[::-1], strict=True)]
        records = [{"question": a, "context": b, "answers": {"text": ["kit"], "answer_start": [0]}} for a, b in pairs]
        return records, [{"text": a, "text_pair": b} for a, b in pairs]
    if objective == "tagging":
        spaced = [rng.choices([word for word in SPACED if " " not in word], k=6) + UNSPACED[:n] for n in (0, 1) * 8]
        unspaced = [[*rng.choices(UNSPACED, k=5), "ban"] for _ in range(4)]
        records = [{"tokens": words, "tags": ["B-X"] + ["O"] * (len(words) - 1)} for words in spaced + unspaced]
        calls = [{"text": " ".join(words)} for words in spaced]
        return records, calls + [{"text": words, "is_split_into_words": True} for words in unspaced]
    if objective == "words":
        sides = [(rng.choices(SPACED, k=4), rng.choices(UNSPACED, k=4)) for _ in range(12)]
        return [{"words": a + b} for a, b in sides], [{"text": " ".join(a) + "".join(b)} for a, b in sides]
    # Two documents of several passages, one of them without a space to cut at.
    unspaced = hard_text(rng, 900, [one for one in FRAGMENTS if not set(one) & set(" \n。")], [""])
    long = [hard_text(rng, 700), unspaced]
    if objective in ("bert", "albert", "gsg"):
        sides = [[hard_text(rng, 5, **ONE_SENTENCE) for _ in "ab"] for _ in range(6)]
        calls = [
            {"text": a} if objective == "gsg" else {"text": f"{a} ban.", "text_pair": f" Den {b}"} for a, b in sides
        ]
        return [{"text": text} for text in ["".join(call.values()) for call in calls] + texts + long], calls
    return [{"text": text} for text in texts + long], [{"text": text} for text in texts]


def training_inputs(inputs, data):
    """The ids and token type ids that the model gets, before they are masked."""
    objective, name = inputs.objective, inputs.objective.config.name
    texts, found = objective.texts(data.whole, 0, inputs.files.cache), []
    for epoch in range(12 if name in ("bert", "albert") else 1):  # until each chunk has been a true pair
        for text in (texts.get(index, epoch) for index in range(len(texts))):
            example = objective.corrupt(text, np.random.default_rng(0))
            ids = example.input_ids if name in ("lm", "bilm") else text.target if name in ("bart", "gsg") else text.ids
            second = example.second_segment if getattr(inputs.config, "type_vocab_size", 0) > 1 else None
            for one in np.split(ids, np.cumsum(example.sequence_lengths or [0])[:-1]):
                found.append((one.tolist(), [int(at >= (second or len(one))) for at in range(len(one))]))
    return found, [texts.get(index, 0).target.tolist() for index in range(len(texts))] if name == "mt" else []


def train_case(workspace, name, settings, objective):
    records, calls = records_and_calls(objective, random.Random(name))
    corpus = write_file(workspace.folder / f"{name}.jsonl", "".join(json.dumps(one) + "\n" for one in records))
    settings |= {"data__train": corpus, "data__holdout": 0, "steps": 1, "batch__sequences": 1}
    settings |= {"data__max_length": calls[0].get("max_length", 400), "objective__name": objective}
    if objective == "words":
        settings |= {"objective__name": "mlm", "objective__masking": "word", "data__words_column": "words"}
    settings |= {"objective__short_seq_prob": 0} if objective in ("bert", "albert") else {}
    settings |= PREFIXES | {"batch__sequences": 2} if objective == "contrastive" else {}
    if objective == "distill":  # the case before it has no head
        settings |= {"teacher__name": settings["model__name"], "objective__distillation": "relations"}
    experiment = workspace.experiment(name, model__optimized=False, batch__micro_tokens=512, **settings)
    pretrain.train(experiment)
    inputs = inputs_of(experiment, find_start(experiment).model_name)
    data, export = load_data(experiment, inputs), workspace.folder / name / "model"
    trained, targets = training_inputs(inputs, data)
    # Each part names the folder, the calls, and what training had.
    parts = {"inputs": (export, calls, trained)}
    if records[0].keys() == {"text"}:
        parts["inputs"][1].extend(record | {"add_special_tokens": False} for record in records)
        trained += [(ids, [0] * len(ids)) for ids in documents_of(data.whole)]
    if targets:
        own = export / "target_tokenizer"
        calls = [{"text_target": one["target"], "truncation": True, "max_length": RECORD_LENGTH} for one in records]
        parts["targets"] = (own if own.exists() else export, calls, [(ids, [0] * len(ids)) for ids in targets])
    return {f"{name} {part}": value for part, value in parts.items()}


@pytest.fixture(
    scope="module",
    params=[pytest.param(CASES, marks=pytest.mark.slow), pytest.param(HUB_CASES, marks=pytest.mark.integration)],
    ids=["small", "hub"],
)
def exports(request, tmp_path_factory):
    workspace, parts, name = Workspace(tmp_path_factory.mktemp("exports")), {}, None
    rng = random.Random(0)
    sources = write_sources(workspace.folder / "sources", [hard_text(rng, 12) for _ in range(100)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "PASSAGE_CHARACTERS", 1500)
        for number, (source, objective, family) in enumerate(request.param):
            if source == "^":
                settings = {"tokenizer__name": None, "model__name": workspace.folder / name / "model"}
                settings |= {"model__overrides": {}}
            elif family == "^":
                settings = sources[source] | {"model__name": workspace.folder / name / "model"}
                settings |= {"model__overrides": {}, "tokenizer__replace": True}
            elif family == "esm":
                config = write_file(workspace.folder / "esm.json", json.dumps(ESM))
                settings = sources[source] | {"model__name": config, "model__overrides": {}}
            else:
                source, _, target = source.partition(" > ")
                settings = sources.get(source, {"tokenizer__name": source}).copy()
                settings |= {"model__name": f"{family}-tiny", "model__overrides": small(f"{family}-tiny")}
                settings |= {"tokenizer__target": sources[target]["tokenizer__name"]} if target else {}
            name = f"{number}-{source.rpartition('/')[2]}-{objective}-{family}".replace(" ", "_").replace("^", "same")
            parts |= train_case(workspace, name, settings, objective)
    return SimpleNamespace(parts=parts, request={name: (str(part[0]), part[1]) for name, part in parts.items()})


@pytest.mark.parametrize("version", ["5", "4.57"])
def test_the_export_gives_the_inputs_of_training(exports, version):
    if version == "5":
        answers = stock_inputs.answer_all(exports.request)
    else:
        answers = run_with_transformers_4(stock_inputs.__file__, exports.request)
    faults = {name: answer for name, answer in answers.items() if isinstance(answer, str)}
    for name in answers.keys() - faults.keys():
        _, calls, trained = exports.parts[name]
        for call, encoded in zip(calls, answers[name], strict=True):
            ids = encoded["input_ids"]
            if (ids, encoded.get("token_type_ids", [0] * len(ids))) not in trained:
                faults[name] = ascii(call)[:300]
    assert answers.keys() == exports.parts.keys()
    assert not faults, json.dumps(faults, indent=1)


def test_the_cases_cover_every_objective():
    assert {objective for _, objective, _ in CASES} >= OBJECTIVES.keys()
