"""How long a rank's host takes to build its share of a step. Without data, it is measured on made-up text."""

import json
import logging
import math
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrain.build.batches import building_together, measure_host_seconds
from pretrain.build.data import Data, learn_classes, load_data
from pretrain.build.data_files import find_data_files
from pretrain.build.inputs import Inputs
from pretrain.config.experiment import DataConfig, Experiment
from pretrain.distributed import ALONE
from pretrain.errors import PretrainError
from pretrain.planning.data_survey import Survey
from pretrain.storage.cache import Cache

_STEPS = 3
_MOST_OWN_TOKENS = 1 << 19
_MOST_SEQUENCES = 1 << 21
"""Beyond these, a part of the step is built, so that planning stays quick."""
_MADE_UP_WORDS = 100_000
_SENTENCE_WORDS = 20


def host_seconds(
    experiment: Experiment, survey: Survey, ranks: int, micro_tokens: int, is_packed: bool, scratch: Path
) -> tuple[float | None, str]:
    """The seconds, if a step can be built, and a note on how they were found."""
    batch, inputs = experiment.batch, survey.inputs
    sequences = batch.sequences or (batch.tokens or 0) / survey.mean_length
    part = min(1, _MOST_OWN_TOKENS * ranks / (sequences * survey.mean_length), _MOST_SEQUENCES / sequences)
    if part < 1 and batch.sequences:
        batch = replace(batch, sequences=max(1, round(batch.sequences * part)))
    elif part < 1 and batch.tokens:
        batch = replace(batch, tokens=round(batch.tokens * part))
    try:
        with building_together(ALONE):
            inputs, data = (inputs, survey.data) if survey.data else _made_up(experiment, inputs, scratch)
            smaller, most = replace(experiment, batch=batch), micro_tokens + inputs.objective.max_length
            seconds = measure_host_seconds(smaller, data, inputs.objective, ranks, most, is_packed, _STEPS)
    except PretrainError as error:
        return None, f"The host's time is not measured. {error.problem}"
    text = {"counted": "the data", "sampled": "the sample", "assumed": "made-up text"}[survey.basis]
    scaled = f", scaled up from {part:.2%} of the batch" * (part < 1)
    return seconds / part, (
        f"The host's time is that of one core of this machine, building one rank's share of {_STEPS} steps from "
        f"{text}{scaled}. A slow disk adds to it."
    )


def write_made_up_text(inputs: Inputs, path: Path, mean_length: float = math.inf) -> None:
    """Records of the tokenizer's own words. They fill every sequence, unless the real ones are much shorter."""
    rng, tokenizer, objective = random.Random(0), inputs.tokenizer, inputs.objective
    ids = rng.sample(range(len(tokenizer)), min(len(tokenizer), 2000))
    known = [word for one in ids if (word := tokenizer.decode([one]).strip()).isalpha()] or ["a"]
    length = objective.max_length - 2 if objective.needs.column else 8 * objective.max_length
    if mean_length < objective.max_length / 2:
        length = max(1, round(mean_length) - 2)

    def record(number: int) -> dict[str, Any]:
        words = rng.choices(known, k=length)
        if objective.needs.label_kind == "tags":
            return {"tokens": words, "tags": rng.choices(["O", "B-X"], k=length)}
        if objective.needs.label_kind == "answers":
            answers = {"text": words[-1:], "answer_start": [0]}
            return {"question": words[0], "context": " ".join(words[:1:-1]), "answers": answers}
        if objective.needs.label_kind == "pairs":
            return {"query": " ".join(words[: 1 + length // 8]), "positive": " ".join(words)}
        if objective.needs.label_kind == "classes":
            return {"text": " ".join(words), "label": rng.sample("abc", 2)}
        text = "\n".join(" ".join(words[at : at + _SENTENCE_WORDS]) for at in range(0, length, _SENTENCE_WORDS))
        column = objective.needs.column
        return {"text": text} | ({column: number % 2 if column == "label" else text} if column else {})

    lines = (json.dumps(record(number)) + "\n" for number in range(max(16, _MADE_UP_WORDS // length)))
    path.write_text("".join(lines), encoding="utf-8-sig")  # the mark overrules data.encoding


def _made_up(experiment: Experiment, inputs: Inputs, scratch: Path) -> tuple[Inputs, Data]:
    write_made_up_text(inputs, path := scratch / "made-up.jsonl")
    config = DataConfig(train=str(path), holdout=0.0, cache=str(scratch / "cache"))
    files = find_data_files(config, type(inputs.objective), Cache(config.cache))
    files = files.with_prefixes(inputs.files.options.prefixes)
    logger = logging.getLogger("pretrain")
    level = logger.level
    logger.setLevel(logging.ERROR)  # a warning about this text would mislead
    try:
        inputs = learn_classes(replace(inputs, files=files, length_limit=None, earlier=None))
        return inputs, load_data(replace(experiment, data=config), inputs)
    finally:
        logger.setLevel(level)
