"""What the throughput benchmark trains, the same for every contender."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import fsspec
import numpy as np
import yaml

from benchmarks.common import TOKENIZER, books

LEARNING_RATE, WEIGHT_DECAY, MASK_RATE = 1e-4, 0.01, 0.15
_RECIPES = Path(__file__).with_name("recipes")
_ARTICLES_PER_FILE = 50  # more than a run takes

Marks = list[tuple[float, int]]
"""After each step: the time, and the real tokens so far."""


@dataclass(frozen=True)
class Workload:
    model: str
    sequences: int
    length: int
    warm_steps: int
    timed_steps: int
    unit: Literal["windows", "paragraphs", "articles"] = "windows"
    """What a sequence is. Only windows all have the full length. A longer paragraph or article is cut into parts."""
    peer_passes: int = 1
    """The gradient accumulation steps that a baseline needs to fit into 80 GB. pretrain finds them by itself."""
    tokenizer: str = TOKENIZER
    recipe: str | None = None
    """A recipe that runs as it is, but for its text and its number of steps. Only pretrain can run it."""
    peers: tuple[str, ...] = ("trainer", "trainer-tuned", "trainer-compiled", "plain-loop")

    @property
    def has_natural_lengths(self) -> bool:
        return self.unit != "windows"

    @property
    def steps(self) -> int:
        return self.warm_steps + self.timed_steps

    def __str__(self) -> str:
        kind = f"{self.unit} of up to" if self.has_natural_lengths else "sequences of length"
        return f"{self.model}, {self.sequences} {kind} {self.length}" + (f" ({self.recipe})" if self.recipe else "")

    def default_corpus(self) -> Path:
        return books().with_name("en_wiki") if self.unit == "articles" else books()

    def recipe_settings(self) -> dict[str, Any]:
        return yaml.safe_load((_RECIPES / f"{self.recipe}.yaml").read_text()) if self.recipe else {}

    def texts(self, corpus: Path) -> Iterator[str]:
        for file in sorted(corpus.glob("*.jsonl*")):
            with fsspec.open(file, compression="infer") as lines:
                for line in islice(lines, _ARTICLES_PER_FILE if self.unit == "articles" else None):
                    text = json.loads(line)["text"]
                    yield from filter(str.strip, text.split("\n")) if self.unit == "paragraphs" else [text]

    def rows(self, corpus: Path) -> list[np.ndarray]:
        """As in transformers' masked-LM example, the short end of a text is dropped if sequences are windows."""
        tokenizer, width, rows = load_tokenizer(self.tokenizer), self.length - 2, []
        for text in self.texts(corpus):  # all at once would add 0.6 GiB to a baseline's peak memory
            lines = text.split("\n")
            ids = [i for line in tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"] for i in line]
            for start in range(0, len(ids) - (0 if self.has_natural_lengths else width - 1), width):
                rows.append(np.array([tokenizer.cls_token_id, *ids[start : start + width], tokenizer.sep_token_id]))
        return rows

    def stock_model(self, **fields: Any) -> Any:
        import transformers

        from pretrain.models.building import ModelSource
        from pretrain.tokenization.tokenizer import Vocabulary

        config = ModelSource.find(self.model).config(fields, Vocabulary.of(load_tokenizer(self.tokenizer)))
        return transformers.AutoModelForMaskedLM.from_config(config)


def load_tokenizer(name: str = TOKENIZER) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def write_synthetic_inputs(work: Workload, folder: Path) -> None:
    """A corpus for one pass of the workload, and a tokenizer of BERT's size. Speed does not depend on the words."""
    import transformers

    from pretrain.doctor import synthetic

    count, size = work.sequences * work.steps, synthetic.BERT_VOCAB_SIZE
    # Mostly short and a few long, as paragraphs are.
    uneven = np.random.default_rng(0).lognormal(4.3, 0.9, count).astype(int).clip(1, work.length - 2)
    texts = synthetic.make_texts(uneven if work.has_natural_lengths else [work.length - 2] * count, size)
    synthetic.write_documents(folder / "corpus.jsonl", map(synthetic.spell, texts))
    transformers.BertTokenizer(str(synthetic.write_vocabulary(folder / "vocab.txt", size))).save_pretrained(folder)


# Grouping by length sorts 50 batches at a time, so only a multiple of 50 steps gets a fair mix of lengths.
# The tiny ones only show that the GPU benchmark runs, on a machine without one.
WORKLOADS = {
    "mini": Workload("bert-mini", 32, 128, warm_steps=4, timed_steps=8, peers=("trainer", "plain-loop")),
    "paragraphs": Workload("bert-mini", 16, 512, 4, 50, unit="paragraphs", peers=("trainer-tuned", "plain-loop")),
    "base": Workload("bert-base", 32, 128, warm_steps=2, timed_steps=2, peers=("trainer",)),
    "recipe": Workload("modernbert-mini", 32, 64, 50, 100, recipe="baseline", peers=("release",)),
    "modernbert": Workload("modernbert-base", 2, 1024, 1, 3, unit="articles", peers=("plain-loop",)),
    "tiny-modernbert": Workload("modernbert-tiny", 4, 160, warm_steps=1, timed_steps=2, peer_passes=2),
    "tiny-large": Workload("bert-tiny", 4, 64, warm_steps=1, timed_steps=2, unit="paragraphs", peer_passes=2),
    "gpu-modernbert": Workload("modernbert-base", 128, 1024, warm_steps=10, timed_steps=20, peer_passes=4),
    "gpu-large": Workload("bert-large", 256, 512, warm_steps=10, timed_steps=50, unit="paragraphs", peer_passes=4),
    "gpu-base": Workload("bert-base", 512, 512, warm_steps=10, timed_steps=50, unit="paragraphs", peer_passes=4),
}
