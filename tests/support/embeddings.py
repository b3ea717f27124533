"""Pairs, sets for scoring embeddings, and small stock models, all from the workspace's words."""

import json
import random

import torch
import transformers

from tests.support.workspace import NO_DROPOUT, PIECES, SHAPE, WORDS

PROMPTS = {"query": "ban ", "document": "kit den "}
LOADED = {"model__overrides": {}, "tokenizer__name": None}
PLAIN_STEPS = {"optimizer__name": "sgd", "optimizer__weight_decay": 0, "schedule__name": "constant"}


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_pairs(count=48, negatives=0, seed=0):
    """A query is some words of its positive. All texts differ."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.sample(WORDS, rng.randint(5, 14)))

    records = [{"positive": text()} for _ in range(count)]
    for record in records:
        record["query"] = " ".join(rng.sample(record["positive"].split(), rng.randint(3, 5)))
        record |= {"negatives": [text() for _ in range(negatives)]} if negatives else {}
    return records


def write_encoder(folder, family="bert", auto=transformers.AutoModel, pieces=PIECES, **fields):
    """Far from its initial weights, so that texts get clearly different states."""
    dropouts = {} if family == "modernbert" else NO_DROPOUT
    ids = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(pieces), **ids | dropouts | SHAPE | fields)
    torch.manual_seed(0)
    model = auto.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.25 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary, model_max_length=64).save_pretrained(folder)
    return folder


def write_sentence_transformer(folder, pooling="mean", normalizes=True, length=20, **options):
    """As the library itself saves one."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    encoder = Transformer(str(write_encoder(folder.with_name(f"{folder.name}-encoder"))), max_seq_length=length)
    modules = [encoder, Pooling(SHAPE["hidden_size"], pooling), *[Normalize()] * normalizes, *options.pop("more", [])]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def write_similarity(path, count=60):
    """The score is the fraction of words that two texts share."""
    rng, records = random.Random(4), []
    for _ in range(count):
        words, shared = rng.sample(WORDS, 48), rng.randint(0, 8)
        first, second = words[: rng.choice([10, 24])], words[:shared] + words[24 : 34 - shared]
        records.append({"sentence1": " ".join(first), "sentence2": " ".join(second), "score": shared / 2})
    write_records(path, records)
    return records


def write_retrieval(folder, split="test", count=40):
    """Gives the queries, the documents and the relevant ones as the evaluator of sentence-transformers takes them."""
    pairs = make_pairs(count, seed=2)
    corpus = [{"_id": f"d{n}", "title": WORDS[n] * (n % 2), "text": one["positive"]} for n, one in enumerate(pairs)]
    queries = {f"q{n}": one["query"] for n, one in enumerate(pairs)}
    relevant = {f"q{n}": {f"d{n}", f"d{n * 7 % count}"} for n in range(count - 5)}
    write_records(folder / "corpus.jsonl", corpus)
    write_records(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    rows = [f"{query}\t{document}\t1\n" for query, documents in relevant.items() for document in sorted(documents)]
    (folder / "qrels").mkdir(exist_ok=True)
    (folder / "qrels" / f"{split}.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", "q0\td5\t0\n", *rows]))
    return queries, {one["_id"]: f"{one['title']} {one['text']}".strip() for one in corpus}, relevant
