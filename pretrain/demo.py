"""`make demo`: train on the prose that Python itself ships, then show what the model learned."""

import ast
import json
import pydoc_data.topics
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import transformers

from pretrain.build.data import load_data
from pretrain.build.inputs import resolve_inputs
from pretrain.build.starting_point import find_start
from pretrain.config.experiment import Experiment, as_list
from pretrain.config.parsing import load_experiment
from pretrain.errors import PretrainError
from pretrain.storage.atomic import write_text
from pretrain.training.run import train

_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_SHORTEST_DOCSTRING = 80
_PROMPTS = (
    "Return [MASK] if the file exists, and False otherwise.",
    "If the key is not found, an exception is [MASK].",
    "Return the number [MASK] bytes written.",
    "This method can [MASK] overridden by subclasses.",
)


def python_prose() -> Iterator[str]:
    yield from pydoc_data.topics.topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    tops = sorted(path for path in library.iterdir() if path.name not in _NOT_PROSE)
    for file in (file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])):
        if file.suffix == ".py" and not _NOT_PROSE & set(file.relative_to(library).parts):
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(file.read_bytes()))
            documented = (node for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
            yield from (text for node in documented if len(text := ast.get_docstring(node) or "") > _SHORTEST_DOCSTRING)


def write_corpus(path: Path) -> None:
    # Each text once, so that no validation document is also trained on.
    texts = dict.fromkeys(" ".join(text.split()).encode(errors="ignore").decode() for text in python_prose())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def frequency_loss(experiment: Experiment) -> float:
    """The loss, on the same validation masks, of guessing each token by how often it occurs in training."""
    inputs = resolve_inputs(experiment, find_start(experiment))
    data = load_data(experiment, inputs)
    assert data.eval_examples
    seen = [data.train.tokens(*data.train.document(index)) for index in range(data.train.num_documents)]
    counts = np.bincount(np.concatenate(seen), minlength=inputs.vocabulary.size) + 1
    labels = [data.eval_examples.build(index, 0).targets["mlm"].labels for index in range(len(data.eval_examples))]
    return float(-np.log(counts[np.concatenate(labels)] / counts.sum()).mean())


def demonstrate(flags: Sequence[str]) -> int:
    experiment = load_experiment("demo", flags=flags)
    write_corpus(Path(as_list(experiment.data.train)[0]))
    result = train(experiment)
    if not result.finished or result.eval_loss is None:
        return 1
    baseline = frequency_loss(experiment)
    print(f"\nValidation loss {result.eval_loss:.2f}, against {baseline:.2f} for guessing by word frequency.\n")
    transformers.logging.disable_progress_bar()
    fill = transformers.pipeline("fill-mask", str(result.output / "model"), top_k=3)
    for prompt in _PROMPTS:
        guesses = ", ".join(f"{guess['token_str']} ({guess['score']:.0%})" for guess in fill(prompt))
        print(f"{prompt}\n    {guesses}")
    return 0 if result.eval_loss < baseline else 1


if __name__ == "__main__":
    try:
        sys.exit(demonstrate(sys.argv[1:]))
    except PretrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
