"""The experiment. Each field's docstring is its line in `--help`.

A key that a DeepSpeed JSON can also set defaults to None, so that a contradiction can be told from a default.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


def as_list(setting: list[str] | str) -> list[str]:
    return [setting] if isinstance(setting, str) else setting


@dataclass(kw_only=True)
class ModelConfig:
    """The model to train."""

    name: str | None = None
    """A preset or a config file (random weights); a hub id, a folder or any source of `convert` (its weights).
    Default: a tiny preset that suits the objective."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Fields of the transformers config to change."""
    attention: Literal["auto", "flash", "efficient", "sdpa", "plain"] = "auto"
    """The attention kernel. flash and efficient need CUDA."""
    deep_init: bool = False
    """Scale the random output projections of N layers by 1/sqrt(2N)."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    optimized: bool = True
    """Replace some of the model's modules by faster ones with the same results. false: use the stock modules only."""
    compile: bool = False
    """Compile each layer with torch.compile, which takes a minute or more at the start. Meant for GPUs. Not with
    ZeRO-3, activation checkpointing or compress."""


@dataclass(kw_only=True)
class TokenizerConfig:
    """How text becomes tokens."""

    name: str | None = None
    """A hub id, a folder, a vocab.txt, a tokenizer.json, a SentencePiece model, or a vocab.json with merges.txt.
    Default: the model's own, else learnt from data.train."""
    kind: Literal["wordpiece", "bpe", "unigram", "char", "space"] | None = None
    """For a vocab.txt or a learnt tokenizer. Default: wordpiece."""
    target: str | None = None
    """The tokenizer of data.target_column, named as above. Default: the same as for the text."""
    add_words: str | None = None
    """A file of words, one a line, to add to the tokenizer and to the model."""
    learn_words: int = 0
    """Add this many words of data.train: those that save the most tokens."""
    vocab_size: int = 30522
    """The most pieces that a learnt tokenizer has."""
    lowercase: bool | None = None
    """For a vocab.txt (default: if it has no capitals) or a learnt tokenizer (default: no)."""


@dataclass(kw_only=True)
class DataConfig:
    """The text."""

    train: list[str] | str = field(default_factory=list)
    """Files, folders, globs and URLs: of text, of ready-made examples, or a prepared store."""
    weights: list[float] | None = None
    """Mix the entries of data.train: for each, its share of the sequences."""
    temperature: float | None = None
    """Mix the entries of data.train by size to the power 1/temperature. Above 1, small ones get more."""
    eval: list[str] | dict[str, list[str] | str] | str = field(default_factory=list)
    """Held-out text, or several sets of it by name. Empty: a small part of data.train is held out."""
    probe: str | None = None
    """A file of labelled texts. Each evaluation fits a linear classifier on the model's states, and scores it."""
    holdout: float = 0.01
    """The share of data.train held out when data.eval is empty, up to 262,144 tokens."""
    max_length: int = 128
    """Tokens in the longest sequence, special ones included."""
    format: str | None = None
    """A reader's name, such as jsonl or csv, for files whose ending does not tell their format."""
    text_column: str | int | None = None
    """The field of a record that holds its text; in a table without a header, its number from 1. Default: found."""
    target_column: str | int | None = None
    """The field that holds a record's translation, or the second text of a labelled pair. Default: found."""
    label_column: str | int | None = None
    """The field that holds a record's class, number or tags. Default: found."""
    words_column: str | None = None
    """A field that holds the text as a list of words, for objective.masking: word."""
    layout: Literal["auto", "blocks", "lines", "file"] = "auto"
    """What a document is in plain text: the lines between blank lines, a line, or the whole file.
    auto: blocks if the file has a blank line inside, else lines."""
    quoting: bool | None = None
    """Whether quotes enclose the cells of a CSV or TSV. false: they are text. Default: found."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1252 or gb18030."""
    skip_bad_records: bool = False
    """Count broken records and go on, instead of stopping at the first."""
    cache: str | None = None
    """The folder for tokenized text. Default: pretrain/ in the user's cache folder."""


@dataclass(kw_only=True)
class ObjectiveConfig:
    """What the model learns to predict."""

    name: str = "mlm"
    """mlm, bert, albert, electra, cls, cls_mlm, regression, tagging, lm, bilm, prefixlm, mt, t5, gsg, bart, or
    module.Class of your own."""
    masking: Literal["token", "word", "span"] | None = None
    """What is masked at a time. Default: span for t5 and bart, else token."""
    mask_rate: float = 0.15
    """The share of a sequence's tokens to predict."""
    final_mask_rate: float | None = None
    """The rate moves in a line from mask_rate to this, over the run."""
    eval_mask_rate: float = 0.15
    """The rate for held-out text, so that runs with different rates compare."""
    max_predictions: int | None = None
    """The most tokens to predict in a sequence."""
    mask_share: float = 0.8
    """The share of those that the model sees as the mask token."""
    random_share: float = 0.1
    """The share of those that it sees as a random token. The rest stay as they are."""
    masks: Literal["stored", "fresh", "static"] = "stored"
    """stored: those of ready-made examples, and for text new ones in every epoch. fresh: always new ones.
    static: the first epoch's examples in every epoch."""
    span_prob: float = 0.2
    """Span lengths are geometric with this chance of ending at each token."""
    longest_span: int = 10
    """In tokens."""
    segmenter: Literal["jieba"] | None = None
    """Finds the words of Chinese text, for masking by word."""
    short_seq_prob: float | None = None
    """How often a sequence is made shorter than it could be. Default: 0.1 for bert and albert, else 0."""
    gap_sentences: Literal["random", "lead"] = "random"
    """Which sentences gsg leaves out."""
    generator_size: float = 0.25
    """For electra: the generator's width, as a share of the model's."""
    rtd_weight: float = 50.0
    """For electra: the weight of the discriminator's loss."""
    disentangled: bool = False
    """For electra: the discriminator's loss does not move the generator's embeddings, as in DeBERTa-v3."""


@dataclass(kw_only=True)
class BatchConfig:
    """The global batch of one optimizer step, over all ranks."""

    sequences: int | None = None
    """Sequences per step. Default: 32."""
    tokens: int | None = None
    """The most real tokens per step, instead of a number of sequences."""
    micro_tokens: int | None = None
    """The most tokens in one forward pass. Default: what fits in memory."""
    ramp: int | float | str = 0
    """How long the batch takes to grow to its full size (a duration)."""
    ramp_from: float = 0.125
    """The share of its full size at which the ramp starts."""


@dataclass(kw_only=True)
class OptimizerConfig:
    """The optimizer. Biases and norms get no weight decay."""

    name: str | None = None
    """adamw (default), adam, bertadam, lamb, stable_adamw, adafactor, muon or sgd."""
    lr: float | None = None
    """The peak learning rate. Default: 5e-4."""
    betas: list[float] | None = None
    """Decay rates of the two moments. Default: [0.9, 0.999]."""
    eps: float | None = None
    """Added to the root of the second moment. Default: 1e-6."""
    momentum: float | None = None
    """For muon (default 0.95) and sgd (default 0)."""
    weight_decay: float | None = None
    """Default: 0.01."""
    independent_decay: bool = False
    """Shrink the weights by weight_decay per step at the peak rate, whatever that rate is."""


@dataclass(kw_only=True)
class ScheduleConfig:
    """The learning rate over time. A duration is a share of the run (below 1), steps, or text like '2B tokens'."""

    name: str | None = None
    """linear (default), cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup, inverse_sqrt,
    tri_stage or wsd (warm-up, stable, decay)."""
    warmup: int | float | str | None = None
    """A duration. Default: 0.06."""
    decay: int | float | str | None = None
    """The duration of the last phase of wsd (default 0.1) and tri_stage (default 0.5)."""
    cycles: int = 1
    """For cosine_with_restarts."""
    power: float = 1.0
    """For polynomial."""
    decay_from_start: bool = False
    """For linear, polynomial and the cosines: the fall counts from step 0, as in the first BERT, so the rate drops
    when the warm-up ends."""


@dataclass(kw_only=True)
class CompressConfig:
    """Make a trained BERT narrower while it trains."""

    width: int | None = None
    """The hidden size to end with. Default: no compression."""
    strategy: Literal["dim", "head"] = "dim"
    """dim makes every head smaller. head removes whole heads."""
    every: int | float | str | None = None
    """Steps (or a share of the run) between the 16 rounds that mark channels. Default: what suits the run's length."""
    penalty: float = 0.5
    """How fast a marked channel is driven to zero: the share of its norm that it loses from one round to the next."""
    lr: float | None = None
    """The compactors' peak learning rate. Default: optimizer.lr."""
    compactors_only: bool = False
    """Train the compactors alone, and leave the model's own weights as they are."""


@dataclass(kw_only=True)
class CheckpointConfig:
    """Saving. A run also saves when it ends or is told to stop."""

    every: int | float | str = "30 minutes"
    """Steps, or text like '30 minutes' or '1B tokens'. 0: only at the end."""
    keep: int = 3
    """How many of the newest checkpoints stay."""
    keep_every: int | float | str = 0
    """Also save a checkpoint at each multiple of this duration, and never remove it."""
    keep_best: bool = False
    """Also keep a checkpoint of the step with the lowest held-out loss."""
    background: bool | None = None
    """Write while training goes on. Default: if a copy of the state fits in memory."""


@dataclass(kw_only=True)
class StartConfig:
    """Begin from a checkpoint of another run."""

    checkpoint: str | None = None
    """A checkpoint's folder, or a run's folder for its newest."""
    restore: Literal["weights", "optimizer", "everything"] = "weights"
    """The weights; the optimizer's state too; or the step and the place in the data too, which branches the run."""


@dataclass(kw_only=True)
class GuardConfig:
    """What happens when training goes wrong."""

    max_skipped: int = 10
    """Stop after this many steps in a row with a non-finite loss or gradient."""
    spike: float | None = None
    """A loss this many times its recent mean rolls back to the last checkpoint and skips the data since."""
    max_rollbacks: int = 3
    """Stop when one checkpoint has been rolled back to this many times and the loss spikes again."""


@dataclass(kw_only=True)
class TrackingConfig:
    """Services that also get the settings and the figures. They never get text."""

    wandb: str | None = None
    """A project of Weights & Biases, as PROJECT or TEAM/PROJECT."""
    mlflow: str | None = None
    """An experiment's name in MLflow. The variable MLFLOW_TRACKING_URI names the server."""


@dataclass(kw_only=True)
class Experiment:
    """An experiment."""

    output: str | None = None
    """The run's folder, or a URL. The same command again resumes the run in it."""
    seed: int = 1
    """Decides the first weights, the order of examples, the masks and dropout."""
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    compress: CompressConfig = field(default_factory=CompressConfig)
    steps: int | None = None
    """The run's length in optimizer steps."""
    epochs: int | float | None = None
    """The run's length in passes over the data. Default: 1, if no length is given."""
    tokens: int | float | str | None = None
    """The run's length in real tokens, such as 20B."""
    time_limit: str | None = None
    """Save and stop this long after the start, such as '23.5 hours'."""
    hang_timeout: str = "10 minutes"
    """Under a launcher, end the job when a rank has hung for this long."""
    log_every: int | float | str = 10
    """Steps (or another duration) between lines of metrics.jsonl."""
    eval_every: int | float | str = 1000
    """Steps (or another duration) between evaluations; the start and the last step have one too. 0: never."""
    profile: int = 0
    """Write a torch.profiler trace of this many steps into the run's profile/, after five that warm up."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    start: StartConfig = field(default_factory=StartConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    deepspeed: str | dict[str, Any] | None = None
    """A DeepSpeed JSON: a path, a shipped name, or the settings themselves. Default: what suits the hardware."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """cpu leaves a GPU alone."""
