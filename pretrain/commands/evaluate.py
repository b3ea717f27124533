"""Score a run, a checkpoint or any stock model on validation text, on minimal pairs, or by its embeddings."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, Literal

from jsonargparse import ArgumentParser
from jsonargparse.typing import NonNegativeInt, PositiveInt

from pretrain.commands.flags import model_parser, over_inherited, parse_with_model
from pretrain.commands.printing import as_json, as_table
from pretrain.config.experiment import AUTO


def parser() -> ArgumentParser:
    result = model_parser("pretrain evaluate", __doc__, "A run, a checkpoint, a folder or a hub id.")
    result.add_argument(
        "--sample_bytes",
        type=NonNegativeInt,
        default=20_000,
        help="Bytes of each set on which pseudo-perplexity is computed, masking one token at a time. 0: skip it.",
    )
    add = result.add_argument_group("Minimal pairs").add_argument
    add("--minimal_pairs", nargs="+", metavar="FILES", help="Files, folders or globs with good and bad sentences.")
    add("--pairs_per_set", type=PositiveInt | None, help="Score only this many pairs of each set. Default: all.")
    add("--skip_pairs", type=NonNegativeInt, default=0, help="Leave out this many pairs at the start of each set.")
    add("--pair_columns", nargs=2, metavar=("GOOD", "BAD"), help="Their names, or numbers from 1. Default: detected.")
    add(
        "--pair_scoring",
        type=Literal["pll", "within_word"],
        default="pll",
        help="For a masked LM. pll: mask one token at a time. within_word: also mask the later tokens of its word.",
    )
    add = result.add_argument_group("Embeddings").add_argument
    add("--similarity", metavar="FILE", help="Text pairs with scores, such as STS-B.")
    add("--retrieval", metavar="FOLDER", help="BEIR's layout, for its qrels/test.tsv. Or another file in its qrels/.")
    add("--truncate_dim", type=PositiveInt | None, help="Score only the first dimensions, as of a Matryoshka model.")
    return result


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse_with_model(parser(), arguments)
    from pretrain.distributed.placement import is_first_rank  # it imports torch, which --help must not
    from pretrain.evaluation.embedding_request import EmbeddingRequest
    from pretrain.evaluation.inheritance import inherit_from_run
    from pretrain.evaluation.pair_request import PairRequest
    from pretrain.evaluation.requested import evaluate_requested

    request = PairRequest(
        flags.minimal_pairs, flags.pairs_per_set, flags.skip_pairs, flags.pair_columns, flags.pair_scoring
    )
    embeddings = EmbeddingRequest(flags.similarity, flags.retrieval, flags.truncate_dim)

    def inherit() -> bool:
        inherit_from_run(experiment, experiment.objective.name == AUTO, over_inherited(parser, arguments))
        return experiment.objective.name == AUTO

    with redirect_stdout(sys.stderr):  # a user's filter may print
        metrics = evaluate_requested(experiment, request, embeddings, int(flags.sample_bytes), inherit)
    if is_first_rank():
        tables = [as_table(metrics.sets) + _notes(list(metrics.sets.values()))] if metrics.sets else []
        tables += _pair_tables(metrics.of_pairs)
        tables += [as_table({kind: own}) for kind, own in metrics.of_embeddings.items()]
        print(as_json(metrics.as_report()) if flags.json else "\n\n".join(tables))
    return 0


def _pair_tables(metrics: dict[str, Any]) -> list[str]:
    """The total comes last, where a terminal still shows it."""
    if not metrics:
        return []
    keys = ["pairs", "ties", "accuracy", "standard_error"]
    groups = [("set", metrics["sets"]), ("phenomenon", metrics["phenomena"])]
    shown = [group for group in groups if len(group[1]) > 1] + [("minimal pairs", {metrics["scoring"]: metrics})]
    columns = [(heading, {key: {name: rows[name][key] for name in rows} for key in keys}) for heading, rows in shown]
    return [as_table(table, heading) for heading, table in columns]


def _notes(sets: Sequence[dict[str, float]]) -> str:
    notes = []
    if any("pseudo_perplexity" in metrics and "bits_per_byte" not in metrics for metrics in sets):
        notes.append("bits_per_byte needs the text itself: name text files in --data.eval.")
    if any(metrics.get("unknown_share") or metrics.get("altered_share") for metrics in sets):
        notes.append("bits_per_byte includes 8 bits for each byte that is unknown, lower-cased or otherwise altered.")
    return "\n\n" + "\n".join(notes) if notes else ""
