"""Similarity and retrieval against the evaluators of sentence-transformers: alone, in a run and in a scorecard."""

import json
import math

import pytest
import transformers
import yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation

import pretrain
from pretrain import UserError
from pretrain.evaluation import embeddings
from pretrain.main import main
from tests.support.embeddings import (
    PROMPTS,
    make_pairs,
    write_encoder,
    write_records,
    write_retrieval,
    write_sentence_transformer,
    write_similarity,
)
from tests.support.processes import Job

pytestmark = pytest.mark.slow


class Sets:
    def __init__(self, folder):
        self.similarity, self.retrieval = folder / "scored.jsonl", folder / "beir"
        self._pairs, self._task = write_similarity(self.similarity), write_retrieval(self.retrieval)
        self.flags = [f"--similarity={self.similarity}", f"--retrieval={self.retrieval}"]

    def ours(self, model, **options):
        found = pretrain.evaluate(model, similarity=self.similarity, retrieval=self.retrieval, **options)
        return flattened(found)

    def theirs(self, folder, **options):
        model = SentenceTransformer(str(folder), device="cpu")
        columns = [[pair[key] for pair in self._pairs] for key in ("sentence1", "sentence2", "score")]
        similarities = model.similarity_pairwise(*(model.encode(texts, **options) for texts in columns[:2]))
        gap = similarities.sort().values.diff().min() / similarities.abs().max()
        assert gap > 1e-6, "Rounding would decide the order of two pairs. Give write_similarity another seed."
        found = evaluation.EmbeddingSimilarityEvaluator(*columns, **options)(model)
        found |= evaluation.InformationRetrievalEvaluator(*self._task, **options)(model)
        kind, names = model.similarity_fn_name, ("ndcg@10", "recall@10", "mrr@10", "accuracy@1")
        metrics = {f"similarity_{name}": found[f"{name}_{kind}"] for name in ("spearman", "pearson")}
        metrics |= {f"retrieval_{name.replace('@', '_at_')}": found[f"{kind}_{name}"] for name in names}
        return pytest.approx(metrics, abs=1e-5)


def flattened(report):
    return {f"{kind}_{name}": v for kind, own in report.items() for name, v in own.items() if isinstance(v, float)}


@pytest.fixture
def sets(tmp_path):
    return Sets(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "prompts": PROMPTS, "default_prompt_name": "query", "length": 12},
        {"normalizes": False, "similarity_fn_name": "dot"},
    ],
)
def test_the_metrics_are_those_of_sentence_transformers(tmp_path, sets, monkeypatch, options):
    monkeypatch.setattr(embeddings, "_TEXTS_PER_RANK", 17)
    monkeypatch.setattr(embeddings, "_QUERIES_AT_A_TIME", 9)
    model = write_sentence_transformer(tmp_path / "model", **options)
    assert sets.ours(model) == sets.theirs(model)
    assert sets.ours(model, truncate_dim=8) == sets.theirs(model, truncate_dim=8) != sets.ours(model)


def test_a_model_in_memory_is_scored_as_its_folder(tmp_path, sets):
    folder = write_sentence_transformer(tmp_path / "model", "cls", prompts=PROMPTS, length=12)
    assert sets.ours(transformers.AutoModel.from_pretrained(folder)) == sets.theirs(folder)
    folder = write_encoder(tmp_path / "masked", auto=transformers.AutoModelForMaskedLM)
    assert sets.ours(transformers.AutoModelForMaskedLM.from_pretrained(folder)) == sets.theirs(folder)


def test_a_model_with_a_head_is_scored_by_its_mean_states(tmp_path, sets, capsys):
    model = write_encoder(tmp_path / "model", "modernbert", transformers.AutoModelForMaskedLM)
    assert main(["evaluate", str(model), *sets.flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert flattened(report) == sets.theirs(model)
    assert (report["similarity"]["pairs"], report["retrieval"]["queries"]) == (60, 35)
    assert main(["evaluate", str(model), *sets.flags]) == 0
    assert f"{report['retrieval']['ndcg_at_10']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("objective", ["mlm", "contrastive"])
def test_a_run_logs_what_its_export_and_its_checkpoint_score(workspace, sets, objective):
    pairs = write_records(workspace.folder / "pairs.jsonl", make_pairs())
    own = {"data__train": pairs, "objective__query_prefix": "ban "} if objective == "contrastive" else {}
    settings = {"objective__name": objective, "eval_every": 3, "model__overrides": {"hidden_size": 16}} | own
    run = workspace.train(**settings, data__similarity=sets.similarity, data__retrieval=sets.retrieval).output
    first, middle, last = (
        {key: value for key, value in line.items() if key.startswith(("similarity", "retrieval"))}
        for line in workspace.lines(having="similarity_spearman")
    )
    assert first != middle != last == sets.theirs(run / "model")
    assert sets.ours(run / "checkpoints/step-6") == pytest.approx(last, abs=1e-5)
    assert pretrain.evaluate(run)["loss"] == pytest.approx(workspace.series(key="eval_loss")[-1], rel=1e-5)
    workspace.train("unscored", **settings)
    assert workspace.series("unscored") == workspace.series()


@pytest.mark.integration
def test_two_ranks_on_zero_3_give_the_same(tmp_path, sets):
    model = write_sentence_transformer(tmp_path / "model", prompts=PROMPTS)
    arguments = ["evaluate", str(model), *sets.flags, "--json", "--batch.micro_tokens=64"]
    job = Job(tmp_path, [*arguments, "--deepspeed={zero_optimization: {stage: 3}}"], ranks=2)
    assert job.statuses() == [0, 0], job.output
    (line,) = (line for line in job.output.splitlines() if line.startswith("{"))
    assert flattened(json.loads(line)) == sets.theirs(model)


def test_grades_are_gains_and_a_query_does_not_retrieve_itself(tmp_path):
    """Worked out by hand. A copy of the query is the best hit of any model."""
    documents = {"q": "ban bat", "copy": "ban bat", "other": "kit"}
    corpus = [{"_id": name, "title": "kit" * (name == "q"), "text": text} for name, text in documents.items()]
    write_records(tmp_path / "corpus.jsonl", corpus)
    write_records(tmp_path / "queries.jsonl", [{"_id": "q", "text": "ban bat"}])
    rows = [{"query-id": "q", "corpus-id": name, "score": n} for name, n in (("copy", 1), ("other", 3), ("gone", 2))]
    judgements = write_records(tmp_path / "qrels/dev.jsonl", rows)
    found = pretrain.evaluate(write_encoder(tmp_path / "model"), retrieval=judgements)["retrieval"]
    ndcg = (1 + 3 / math.log2(3)) / (3 + 2 / math.log2(3) + 1 / 2)
    expected = {"ndcg_at_10": ndcg, "recall_at_10": 2 / 3, "mrr_at_10": 1, "accuracy_at_1": 1}
    assert found == pytest.approx(expected | {"queries": 1, "documents": 3})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("beir/qrels/test.tsv", None, "no files named qrels/test"),
        ("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\nq99\td1\t1\n", "the query 'q99'"),
        ("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\nq1\t1\t1\n", "no relevant document"),
        ("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\nq1\td1\tyes\n", "Record 1 of .* not a number"),
        ("beir/qrels/test.tsv", "query_id\tcorpus_id\tscore\nq1\td1\t1\n", "with the header query-id, corpus-id"),
        ("beir/corpus.jsonl", '{"_id": "d1", "text": "a"}\n' * 2, "the id 'd1' twice"),
        ("beir/queries.jsonl", '{"id": "q1", "text": "a"}\n', "Record 1 of .* has no _id"),
        ("scored.jsonl", '{"sentence1": "a", "sentence2": "b", "score": 1, "label": 0}\n', "a label and a score"),
        ("scored.jsonl", '{"sentence1": "a", "sentence2": "b", "x": 1, "y": 0}\n', "sentence1, sentence2 and score"),
        ("scored.jsonl", '{"text": "a b", "score": 1}\n', "fewer than two texts"),
        ("scored.jsonl", '{"sentence1": "a", "sentence2": "b", "score": 1}\n' * 2, "no two different scores"),
    ],
)
def test_broken_files_are_refused_before_the_model_is_loaded(tmp_path, sets, file, content, message):
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    with pytest.raises(UserError, match=message):
        sets.ours(tmp_path / "no model")


def test_a_scorecard_has_both_beside_random_weights_and_follows_the_prompts(tmp_path, sets):
    model = write_sentence_transformer(tmp_path / "model", prompts=PROMPTS)
    tasks = {"alike": {"similarity": "scored.jsonl"}, "search": {"retrieval": "beir"}}
    (suite := tmp_path / "suite.yaml").write_text(yaml.safe_dump({"tasks": tasks, "data": {"cache": "cache"}}))
    command, means = ["scorecard", str(model), f"--suite={suite}", f"--output={tmp_path / 'card'}"], []
    for prompts in (PROMPTS, {"query": "sun sat "}):
        (model / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
        assert main(command) == 0
        card, ours = json.loads((tmp_path / "card/scorecard.json").read_text()), sets.ours(model)
        results = card["models"][str(model)]
        means.append([results[name]["mean"] for name in tasks])
        assert means[-1] == pytest.approx([ours["similarity_spearman"], ours["retrieval_ndcg_at_10"]])
        assert all(results[name]["random"]["state"] == "finished" and results[name]["gain"] for name in tasks)
    assert means[0] != means[1] and card["tasks"]["search"]["metric"] == "ndcg_at_10"
    assert main([*command, "--split=validation"]) == 2  # it must not fall back on the test files


@pytest.mark.integration
def test_minilm_has_its_published_score(shared):
    test = shared / "data/tasks/stsb/stsb-en-test.csv"
    found = pretrain.evaluate("sentence-transformers/all-MiniLM-L6-v2", similarity=test)["similarity"]
    assert found == pytest.approx({"spearman": 0.8203, "pearson": 0.8274, "pairs": 1379}, abs=1e-4)
