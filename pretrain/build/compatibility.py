"""Refusing to continue a checkpoint with an experiment that does not fit it, or on ranks that differ."""

from typing import Any

from pretrain.build.data import Data
from pretrain.build.identity import check_identity, identify, labelled_facts, stored_batch_size, without_model_config
from pretrain.build.inputs import Inputs
from pretrain.build.settings import Settings
from pretrain.build.starting_point import StartingPoint
from pretrain.distributed import Ranks
from pretrain.errors import UserError


def check_compatibility(
    settings: Settings, start: StartingPoint, inputs: Inputs, data: Data | None, ranks: Ranks
) -> dict[str, Any]:
    """Gives the run's identity, which its checkpoints store. Without data, it checks what it can before tokenizing."""
    experiment = settings.experiment
    with ranks.together():
        identity = identify(experiment, inputs, data)
        if start.state:
            name = start.checkpoint.name if start.checkpoint else experiment.output
            comparable = without_model_config(identity) if start.has_only_compressed_model else identity
            check_identity(start.state.identity, comparable, str(start.restore), name)
            before = stored_batch_size(start.state.identity, experiment.batch.sequences)
            if start.restore == "resume" and settings.batch_follows_ranks and before != experiment.batch.sequences:
                raise UserError(
                    f"On {ranks.size} ranks {settings.engine.json_file.name} gives a batch of "
                    f"{experiment.batch.sequences} sequences, but this run's was {before}.",
                    f'Set batch.sequences: {before}, and write "auto" for gradient_accumulation_steps.',
                )
    if data:
        facts = labelled_facts(identity)
        facts["the number of validation examples"] = len(data.eval_examples or ())
        ranks.require_same(facts, "Give every host the same data, tokenizer and model.")
    return identity
