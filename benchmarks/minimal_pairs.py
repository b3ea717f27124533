"""A published model on BLiMP: its accuracy beside the published one, and its scores and speed beside a plain loop's.

python -m benchmarks.minimal_pairs --pairs_per_set 20 --compared_per_set 2
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import transformers

from benchmarks.common import books, describe_machine
from pretrain.build.minimal_pairs import MinimalPair, read_pairs
from pretrain.config.experiment import Experiment, ModelConfig
from pretrain.evaluation.minimal_pairs import Scoring, pair_metrics, pair_scores
from pretrain.evaluation.standalone import pair_scoring

BERT = "google-bert/bert-base-cased"
PUBLISHED = {(BERT, "pll"): 84.2, (BERT, "within_word"): 84.7}
"""On all 67,000 pairs, by Kauf and Ivanova (2023)."""
SENTENCES_PER_BATCH = 8


def first_of_each_set(pairs: Sequence[MinimalPair], count: int) -> list[MinimalPair]:
    seen, first = Counter[str](), []
    for pair in pairs:
        seen[pair.set] += 1
        first += [pair] * (seen[pair.set] <= count)
    return first


@torch.no_grad()
def plain_scores(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerBase,
    texts: list[str],
    scoring: Scoring,
) -> list[float]:
    """One padded batch with the masked copies of all the texts."""
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    rows, places, copies = [], [], []
    for row, ids in enumerate(batch.input_ids):
        words = batch.word_ids(row)
        for at in (at for at, word in enumerate(words) if word is not None):
            later = [n for n in range(at, len(words)) if words[n] == words[at]]
            copies.append(
                ids.index_fill(0, torch.tensor(later[: 1 if scoring == "pll" else None]), tokenizer.mask_token_id)
            )
            rows.append(row)
            places.append(at)
    logits = model(torch.stack(copies).to(model.device), batch.attention_mask[rows].to(model.device)).logits
    every = torch.arange(len(rows))
    of_tokens = logits[every, places].log_softmax(-1).cpu()[every, batch.input_ids[rows, places]]
    return np.bincount(rows, of_tokens.numpy()).tolist()


def with_stock(name: str, pairs: Sequence[MinimalPair], scoring: Scoring) -> tuple[np.ndarray, float]:
    """The scores in fp32, and the seconds that they took."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    texts, scores, began = [text for pair in pairs for text in (pair.good, pair.bad)], [], time.perf_counter()
    for first in range(0, len(texts), SENTENCES_PER_BATCH):
        scores += plain_scores(model, tokenizer, texts[first : first + SENTENCES_PER_BATCH], scoring)
    return np.reshape(scores, (-1, 2)), time.perf_counter() - began


def compare(options: argparse.Namespace, pairs: Sequence[MinimalPair]) -> None:
    expected, stock_seconds = with_stock(options.model, pairs, options.scoring)
    print(f"transformers, padded, fp32: {len(pairs):,} pairs in {stock_seconds:.1f} s", flush=True)
    for deepspeed in dict.fromkeys(["zero0_fp32", options.deepspeed]):
        experiment = Experiment(model=ModelConfig(name=options.model), deepspeed=deepspeed)
        with pair_scoring(experiment, pairs) as (evaluator, tokens):
            began = time.perf_counter()
            found = pair_scores(evaluator, tokens, options.scoring)
            seconds = time.perf_counter() - began
        flipped = np.count_nonzero((found[:, 0] > found[:, 1]) != (expected[:, 0] > expected[:, 1]))
        print(
            f"pretrain, {deepspeed}: {seconds:.1f} s, {stock_seconds / seconds:.2f} times as fast. Scores differ by "
            f"{np.abs(found - expected).max():.1e} at most, and {flipped} pairs are decided differently.",
            flush=True,
        )


def score(options: argparse.Namespace, pairs: Sequence[MinimalPair]) -> None:
    experiment = Experiment(model=ModelConfig(name=options.model), deepspeed=options.deepspeed)
    with pair_scoring(experiment, pairs) as (evaluator, tokens):
        began = time.perf_counter()
        metrics = pair_metrics(evaluator, tokens, options.scoring)
        seconds = time.perf_counter() - began
    for name, one in metrics["phenomena"].items():
        print(f"  {name:28}{100 * one['accuracy']:6.1f}")
    accuracy, error = 100 * metrics["accuracy"], 100 * metrics["standard_error"]
    print(
        f"{options.deepspeed}: {accuracy:.1f} ± {error:.1f} (standard error) on {len(pairs):,} pairs in {seconds:.0f} s"
    )
    if published := PUBLISHED.get((options.model, options.scoring)):
        distance = abs(accuracy - published) / error if error else math.inf
        print(f"Published: {published}, which is {distance:.1f} standard errors away")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=BERT, help="A masked LM's hub id or folder.")
    parser.add_argument("--pairs", default=str(books().with_name("tasks") / "blimp"))
    parser.add_argument("--pairs_per_set", type=int, default=20, help="For the accuracy. 0: skip it.")
    parser.add_argument("--compared_per_set", type=int, default=2, help="For the comparison. 0: skip it.")
    parser.add_argument("--scoring", choices=["pll", "within_word"], default="pll")
    parser.add_argument("--deepspeed", default="zero0_fp32", help="zero0 computes in the fastest precision.")
    options = parser.parse_args()
    print(describe_machine())
    pairs = read_pairs(options.pairs, Experiment().data)
    if options.compared_per_set:
        compare(options, first_of_each_set(pairs, options.compared_per_set))
    if options.pairs_per_set:
        score(options, first_of_each_set(pairs, options.pairs_per_set))


if __name__ == "__main__":
    main()
