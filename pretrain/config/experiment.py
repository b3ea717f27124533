"""The experiment. Each field's docstring is its line in `--help`.

A key that a DeepSpeed JSON can also set defaults to None, so that a conflict between the two can be detected.
"""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal

from pretrain.config.objective_settings import ObjectiveConfig as ObjectiveConfig
from pretrain.config.ranges import ALL_POSITIVE, BETAS, FRACTION, POSITIVE, POSITIVE_FRACTION, at_least, ranged
from pretrain.config.section import Section
from pretrain.config.values import named

DEFAULT_LENGTH = 128
FINETUNING_HOLDOUT = 0.1
AUTO = "auto"
"""As objective.name of `evaluate` and `finetune`: they detect the objective."""


def as_list(setting: list[str] | str) -> list[str]:
    return [setting] if isinstance(setting, str) else setting


def _is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode(b"", name), str)
    except LookupError:
        return False


@dataclass(kw_only=True)
class ModelConfig(Section):
    """The model to train."""

    name: str | None = None
    """A preset or a config file, for random weights; or a hub id, a folder or any source of `convert`, for pretrained
    weights. Default: a tiny preset that suits the objective."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Fields of the transformers config to override."""
    layers: list[int] | None = None
    """Keep only these layers of a pretrained model, counted from 0, as in [0, 2, 4, 7, 9, 11]. Default: all."""
    attention: Literal["auto", "triton", "flash", "efficient", "sdpa", "plain"] = "auto"
    """The attention kernel. triton, flash and efficient need CUDA."""
    deep_init: bool = False
    """Scale the initial weights of the output projections by 1/sqrt(2N), for a model of N layers."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass to save memory, as gradient_checkpointing in transformers."""
    optimized: bool = True
    """Replace some of the model's modules by optimized ones with the same results. false: use only the stock ones."""
    compile: bool = False
    """Compile each layer with torch.compile, which takes a minute or more at the start. It is meant for GPUs, and
    does not work with ZeRO-3, activation checkpointing or compress."""


@dataclass(kw_only=True)
class TeacherConfig(Section):
    """The frozen model from which the objective distill learns."""

    name: str | None = None
    """A hub id, a folder, a run or any source of `convert`. A student with random weights gets its tokenizer."""
    layer: int | None = ranged(None, at_least(0))
    """The layer whose attention relations are learnt, counted from 0. Default: the last."""


@dataclass(kw_only=True)
class TokenizerConfig(Section):
    """How text becomes tokens."""

    name: str | None = None
    """A hub id, a folder, a vocab.txt, a tokenizer.json, a SentencePiece model, or a vocab.json with merges.txt.
    Default: the model's tokenizer, or else a new one trained on data.train."""
    kind: Literal["wordpiece", "bpe", "unigram", "char", "space"] | None = None
    """The algorithm of a vocab.txt or of a newly trained tokenizer. Default: wordpiece, or bpe to train on source
    code."""
    target: str | None = None
    """The tokenizer of data.target_column, in any form that tokenizer.name takes. Default: that of the text."""
    replace: bool = False
    """Give a trained model a new vocabulary: that of tokenizer.name, or else one trained on data.train. The new
    embeddings start from the old ones."""
    add_words: str | None = None
    """A file of words, one per line, to add to the tokenizer and to the model."""
    learn_words: int = ranged(0, at_least(0))
    """Add this many words from data.train to the vocabulary, choosing those that save the most tokens."""
    vocab_size: int = ranged(30522, at_least(16))
    """The maximum vocabulary size of a newly trained tokenizer."""
    lowercase: bool | None = None
    """Lowercase the text, for a vocab.txt (default: if it has no capitals) or a new tokenizer (default: false)."""
    straight_quotes: bool = False
    """A newly trained tokenizer reads curly quotes and apostrophes as straight ones."""
    character_coverage: float = ranged(1.0, POSITIVE_FRACTION)
    """The fraction of the text whose characters a newly trained vocabulary must have, as in SentencePiece. Below 1,
    the rarest characters outside ASCII get no token."""

    @property
    def adds_words(self) -> bool:
        return bool(self.add_words or self.learn_words)

    @property
    def changes_vocabulary(self) -> bool:
        return self.adds_words or self.replace


@dataclass(kw_only=True)
class DataConfig(Section):
    """The training and validation data."""

    train: list[str] | str = field(default_factory=list)
    """Files, folders, globs and URLs that hold text, preprocessed examples or a prepared store."""
    weights: list[float] | None = field(default=None, metadata={"range": ALL_POSITIVE})
    """Sampling weights: for each entry of data.train, its proportion of the sequences."""
    temperature: float | None = ranged(None, POSITIVE)
    """Sample the entries of data.train by size to the power 1/temperature. Above 1, small ones are upsampled."""
    eval: list[str] | dict[str, list[str] | str] | str = field(default_factory=list)
    """The validation set, or several by name. If empty, a small part of data.train is split off for validation."""
    probe: str | None = None
    """A file of labelled texts. Each evaluation fits a linear probe on the model's hidden states, and scores it."""
    minimal_pairs: list[str] | str = field(default_factory=list)
    """Files, folders and globs with good and bad sentences, such as BLiMP. Each evaluation scores these pairs."""
    pairs_per_set: int | None = ranged(None, at_least(1))
    """Score only the first pairs of each set in data.minimal_pairs. Default: all."""
    similarity: str | None = None
    """A file of text pairs with scores, such as STS-B. Each evaluation scores the model's embeddings on it."""
    retrieval: str | None = None
    """A folder in BEIR's layout, or one of the files in its qrels/. Each evaluation scores the embeddings on it."""
    holdout: float = ranged(0.01, (lambda value: 0 <= value <= 0.5, "from 0 to 0.5"))
    """The fraction of data.train that is split off for validation when data.eval is empty, up to 262,144 tokens."""
    max_length: int | None = None
    """The maximum sequence length, including special tokens. Default: 128. For records with a label or a target, more
    if they need it and the model takes it."""
    format: str | None = named(None)
    """A reader's name, such as jsonl or csv, for files whose extension does not show their format."""
    text_column: str | int | None = None
    """The column that holds the text or the query. In a table without a header, its number from 1. Default:
    detected."""
    target_column: str | int | None = None
    """The column that holds the translation, the positive, or the second text of a labelled pair, or none. Default:
    detected."""
    label_column: str | int | None = None
    """The column that holds the class, number or tags. For multilabel, also columns of 0 and 1, as in a,b,c.
    Default: detected."""
    class_names: list[str | int] | None = None
    """The classes or tags in the order of their ids, which also names a file's integer labels. Default: detected."""
    words_column: str | None = None
    """A column that holds the text as a list of words, for objective.masking: word."""
    layout: Literal["auto", "blocks", "lines", "file"] = "auto"
    """What a document is in plain text: the lines between blank lines, a line, or the whole file.
    auto: file for Markdown and source code, blocks if blank lines divide the file, else lines."""
    quoting: bool | None = None
    """Whether quotes enclose the cells of a CSV or TSV. false: quotes are ordinary text. Default: detected."""
    encoding: str | None = ranged(None, (_is_text_encoding, "an encoding that Python knows, such as cp1252"))
    """The encoding of text files that are not Unicode, such as cp1252 or gb18030."""
    skip_bad_records: bool = False
    """Skip and count malformed records, instead of stopping at the first."""
    filters: list[Any] = field(default_factory=list)
    """Rules that a document of data.train must pass, in order. Each is a name, or a name with its settings."""
    dedup: Literal["none", "exact", "minhash"] = "none"
    """Remove the copies of a document within each source of data.train. minhash also finds near copies."""
    max_tokens: int | None = ranged(None, at_least(1))
    """Take this many tokens, such as 20B, from each source of data.train, spread over its files. Default: all."""
    examples_per_class: int | None = ranged(None, at_least(1))
    """Train on this many records of each class, drawn by `seed` after the validation split. Default: all."""
    max_examples: int | None = ranged(None, at_least(1))
    """Train on this many records with a label or a target, drawn by `seed` after the validation split. Default: all."""
    cache: str | None = None
    """The folder for tokenized text. Default: pretrain/ in the user's cache folder."""


@dataclass(kw_only=True)
class BatchConfig(Section):
    """The global batch of one optimizer step, over all ranks."""

    sequences: int | None = ranged(None, at_least(1))
    """The global batch size, in sequences. A query with its positive and its negatives counts as one. Default: 32."""
    tokens: int | None = None
    """The maximum global batch size in tokens, not counting padding. It replaces batch.sequences."""
    micro_tokens: int | None = None
    """The maximum number of tokens in a micro-batch. Default: what fits in memory."""
    ramp: int | float | str = 0
    """The duration of the batch size warmup, over which the batch grows to its full size."""
    ramp_from: float = ranged(0.125, FRACTION)
    """The fraction of the full batch size at which batch.ramp starts."""


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    """The optimizer. Biases and norms get no weight decay."""

    name: str | None = named(None)
    """adamw (default), adam, bertadam, lamb, stable_adamw, adafactor, muon or sgd."""
    lr: float | None = ranged(None, at_least(0))
    """The peak learning rate. Default: 5e-4 for random weights, and 5e-5 for trained ones. `finetune` goes by the
    model's width."""
    betas: list[float] | None = field(default=None, metadata={"range": BETAS})
    """Decay rates of the two moments. Default: [0.9, 0.999]."""
    eps: float | None = ranged(None, POSITIVE)
    """Added to the square root of the second moment. Default: 1e-6."""
    momentum: float | None = ranged(None, (lambda value: 0 <= value < 1, "at least 0 and below 1"))
    """The momentum of muon (default 0.95) and sgd (default 0)."""
    weight_decay: float | None = ranged(None, at_least(0))
    """The weight decay. Default: 0.01."""
    independent_decay: bool = False
    """Decouple weight decay from optimizer.lr: at the peak learning rate, weights shrink by weight_decay per step."""


@dataclass(kw_only=True)
class ScheduleConfig(Section):
    """The learning rate schedule. A duration is a fraction of the run (below 1), steps, or text like '2B tokens'."""

    name: str | None = named(None, ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"))
    """linear (default), cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup, inverse_sqrt,
    one_minus_sqrt, tri_stage or wsd (warmup, stable, decay)."""
    warmup: int | float | str | None = None
    """The duration of the learning rate warmup. Default: 0.06."""
    decay: int | float | str | None = None
    """The duration of the final decay of wsd (default 0.1), tri_stage (default 0.5) and one_minus_sqrt (default: all
    that follows the warmup)."""
    min_lr_ratio: float | None = ranged(None, FRACTION)
    """The floor of the learning rate after the warmup, as a fraction of optimizer.lr. Default: 0, but 0.05 for
    tri_stage, and a learning rate of 1e-7 for polynomial."""
    cycles: int = ranged(1, at_least(1))
    """The number of cycles of cosine_with_restarts."""
    power: float = ranged(1.0, POSITIVE)
    """The exponent of polynomial."""
    decay_from_start: bool = False
    """For linear, polynomial and the cosines: the decay starts at step 0, as in the original BERT, so the learning
    rate drops when the warmup ends."""


@dataclass(kw_only=True)
class CompressConfig(Section):
    """Make a trained BERT narrower while it trains."""

    width: int | None = ranged(None, at_least(1))
    """The final hidden size. Default: no compression."""
    strategy: Literal["dim", "head"] = "dim"
    """dim makes every attention head smaller. head prunes entire heads."""
    every: int | float | str | None = None
    """Steps (or a fraction of the run) between the 16 rounds that mark channels. Default: from the run's length."""
    penalty: float = ranged(0.5, at_least(0.001))
    """How fast a marked channel is driven to zero: the fraction of its norm that it loses between two rounds."""
    lr: float | None = ranged(None, at_least(0))
    """The compactors' peak learning rate. Default: optimizer.lr."""
    compactors_only: bool = False
    """Train only the compactors, and freeze the model's weights."""


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """Checkpointing. A run also saves a checkpoint when it ends or is asked to stop."""

    every: int | float | str = "30 minutes"
    """The interval between checkpoints: steps, or text like '30 minutes' or '1B tokens'. 0: only at the end."""
    keep: int | None = ranged(None, at_least(1))
    """How many of the newest checkpoints to keep, as save_total_limit in transformers. Default: 3."""
    keep_every: int | float | str | None = None
    """Also save a checkpoint at each multiple of this duration, and never remove it. Default: 0, for none."""
    keep_best: bool | None = None
    """Also keep a checkpoint of the step with the lowest validation loss. `finetune` goes by the task's metric, and
    exports that step. Default: false."""
    background: bool | None = None
    """Write checkpoints asynchronously, while training continues. Default: if a copy of the state fits in memory."""


@dataclass(kw_only=True)
class StartConfig(Section):
    """Start from a checkpoint of another run."""

    checkpoint: str | None = None
    """A checkpoint's folder, or a run's folder for its newest."""
    restore: Literal["weights", "optimizer", "everything"] = "weights"
    """Load the weights; also the optimizer state; or also the step and the data position, which branches the run."""


@dataclass(kw_only=True)
class GuardConfig(Section):
    """What happens when training diverges."""

    max_skipped: int = ranged(10, at_least(1))
    """Stop after this many steps in a row with a non-finite loss or gradient."""
    spike: float | None = ranged(None, (lambda value: value > 1, "above 1"))
    """A loss this many times its recent mean rolls back to the last checkpoint and skips the data since."""
    max_rollbacks: int = ranged(3, at_least(1))
    """Stop when one checkpoint has been rolled back to this many times and the loss spikes again."""


@dataclass(kw_only=True)
class TrackingConfig(Section):
    """Experiment trackers, which receive the settings and the metrics, but never any text."""

    wandb: str | None = None
    """A project of Weights & Biases, as PROJECT or TEAM/PROJECT."""
    mlflow: str | None = None
    """An experiment's name in MLflow. The variable MLFLOW_TRACKING_URI names the server."""


@dataclass(kw_only=True)
class Experiment(Section):
    """An experiment."""

    output: str | None = ranged(None, (bool, "a folder"))
    """The run's folder, or a URL. Running the same command again resumes the run in it."""
    seed: int = ranged(1, (lambda value: 0 <= value < 2**63, "from 0 to 2^63"))
    """Determines the initial weights, the order of examples, the masks and dropout."""
    model: ModelConfig = field(default_factory=ModelConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    compress: CompressConfig = field(default_factory=CompressConfig)
    steps: int | None = ranged(None, at_least(1))
    """The run's length in optimizer steps."""
    epochs: int | float | None = ranged(None, POSITIVE)
    """The run's length in passes over the data. Default: 1, if no length is given."""
    tokens: int | float | str | None = None
    """The run's length in tokens, not counting padding, such as 20B."""
    phases: list[dict[str, Any]] = field(default_factory=list)
    """The phases of the run, in order. Each has a name and a length, and overrides keys of the experiment."""
    time_limit: str | None = None
    """Save and stop this long after the start, such as '23.5 hours', 90m or 23:30:00."""
    hang_timeout: str = "10 minutes"
    """Under a launcher, end the job when a rank has hung for this long."""
    log_every: int | float | str = 10
    """Steps (or another duration) between lines of metrics.jsonl."""
    eval_every: int | float | str = 1000
    """Steps (or another duration) between evaluations; the start and the last step have one too. 0: never."""
    profile: int = ranged(0, at_least(0))
    """Write a torch.profiler trace of this many steps into the run's profile/, after up to five warmup steps."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    start: StartConfig = field(default_factory=StartConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    deepspeed: str | dict[str, Any] | None = None
    """A DeepSpeed config: a path, a shipped config's name, or the settings inline. Default: what suits the hardware."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto uses a GPU if there is one. cpu never does."""
