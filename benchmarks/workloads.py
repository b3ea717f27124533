"""What the throughput benchmark trains, the same for every contender."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import TOKENIZER

LEARNING_RATE, WEIGHT_DECAY, MASK_RATE = 1e-4, 0.01, 0.15

Marks = list[tuple[float, int]]
"""After each step: the time, and the real tokens so far."""


@dataclass(frozen=True)
class Workload:
    model: str
    sequences: int
    length: int
    warm_steps: int
    timed_steps: int
    paragraphs: bool = False
    """Whether each sequence is a paragraph, instead of having the full length."""
    peer_passes: int = 1
    """The gradient accumulation steps that a baseline needs to fit into 80 GB. pretrain finds them by itself."""
    tokenizer: str = TOKENIZER

    @property
    def steps(self) -> int:
        return self.warm_steps + self.timed_steps

    def __str__(self) -> str:
        kind = "paragraphs of up to" if self.paragraphs else "sequences of length"
        return f"{self.model}, {self.sequences} {kind} {self.length}"

    def texts(self, corpus: Path) -> Iterator[str]:
        for file in sorted(corpus.glob("*.jsonl")):
            for line in file.read_bytes().splitlines():
                text = json.loads(line)["text"]
                yield from filter(str.strip, text.split("\n")) if self.paragraphs else [text]

    def rows(self, corpus: Path) -> list[np.ndarray]:
        """As in transformers' masked-LM example, the short end of a text is dropped unless it is a paragraph."""
        tokenizer, width, rows = load_tokenizer(self.tokenizer), self.length - 2, []
        for text in self.texts(corpus):  # all at once would add 0.6 GiB to a baseline's peak memory
            lines = text.split("\n")
            ids = [i for line in tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"] for i in line]
            for start in range(0, len(ids) - (0 if self.paragraphs else width - 1), width):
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
    texts = synthetic.make_texts(uneven if work.paragraphs else [work.length - 2] * count, size)
    synthetic.write_documents(folder / "corpus.jsonl", map(synthetic.spell, texts))
    transformers.BertTokenizer(str(synthetic.write_vocabulary(folder / "vocab.txt", size))).save_pretrained(folder)


# Grouping by length sorts 50 batches at a time, so only a multiple of 50 steps gets a fair mix of lengths.
# The tiny ones only show that the GPU benchmark runs, on a machine without one.
WORKLOADS = {
    "mini": Workload("bert-mini", 32, 128, warm_steps=4, timed_steps=8),
    "paragraphs": Workload("bert-mini", 16, 512, warm_steps=4, timed_steps=50, paragraphs=True),
    "base": Workload("bert-base", 32, 128, warm_steps=2, timed_steps=2),
    "tiny-modernbert": Workload("modernbert-tiny", 4, 160, warm_steps=1, timed_steps=2, peer_passes=2),
    "tiny-large": Workload("bert-tiny", 4, 64, warm_steps=1, timed_steps=2, paragraphs=True, peer_passes=2),
    "gpu-modernbert": Workload("modernbert-base", 128, 1024, warm_steps=10, timed_steps=20, peer_passes=4),
    "gpu-large": Workload("bert-large", 256, 512, warm_steps=10, timed_steps=50, paragraphs=True, peer_passes=4),
    "gpu-base": Workload("bert-base", 512, 512, warm_steps=10, timed_steps=50, paragraphs=True, peer_passes=4),
}
