"""Question answering with nothing but stock transformers, in the manner of its `run_qa.py`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

_BEST_POSITIONS, _BATCH = 20, 16


def stock_windows(tokenizer: Any, question: str, context: str, max_length: int, stride: int) -> list[dict[str, Any]]:
    """Each has the model's `inputs`, and for each position in the context its characters."""
    encoded = tokenizer(question.strip(), context, return_offsets_mapping=True, verbose=False)
    offsets, inside = encoded.pop("offset_mapping"), [n for n, part in enumerate(encoded.sequence_ids()) if part == 1]
    before, after = list(range(inside[0])), list(range(inside[-1] + 1, len(offsets)))
    room, windows = max_length - len(before) - len(after), []
    for begin in range(0, max(1, len(inside) - stride), room - stride):
        kept = inside[begin : begin + room]
        inputs = {name: [values[n] for n in before + kept + after] for name, values in encoded.items()}
        windows.append({"inputs": inputs, "offsets": {len(before) + at: offsets[n] for at, n in enumerate(kept)}})
    return windows


@torch.no_grad()
def stock_answers(
    folder: Any,
    rows: Sequence[Mapping[str, Any]],
    max_length: int = 384,
    stride: int = 128,
    longest: int = 30,
    null_threshold: float = math.inf,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> list[str]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder, dtype=dtype).to(device).eval()
    by_row = [stock_windows(tokenizer, row["question"], row["context"], max_length, stride) for row in rows]
    windows = list(itertools.chain(*by_row))
    for first in range(0, len(windows), _BATCH):
        batch = windows[first : first + _BATCH]
        output = model(**tokenizer.pad([window["inputs"] for window in batch], return_tensors="pt").to(device))
        for window, starts, ends in zip(batch, output.start_logits.tolist(), output.end_logits.tolist(), strict=True):
            window["starts"], window["ends"] = starts, ends
    return [_answer(row["context"], own, longest, null_threshold) for row, own in zip(rows, by_row, strict=True)]


def _answer(context: str, windows: Sequence[Mapping[str, Any]], longest: int, null_threshold: float) -> str:
    best, answer = -math.inf, ""
    for window in windows:
        offsets, starts, ends = window["offsets"], window["starts"], window["ends"]
        likely = [sorted(offsets, key=logits.__getitem__)[-_BEST_POSITIONS:] for logits in (starts, ends)]
        for start, end in itertools.product(*likely):
            if 0 <= end - start < longest and starts[start] + ends[end] > best:
                best, answer = starts[start] + ends[end], context[offsets[start][0] : offsets[end][1]].strip()
    null = min(window["starts"][0] + window["ends"][0] for window in windows)
    return "" if null - best > null_threshold else answer
