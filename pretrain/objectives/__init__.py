"""One module an objective."""

from pretrain.errors import look_up
from pretrain.objectives.base import Objective
from pretrain.objectives.bert import NextSentence
from pretrain.objectives.mlm import MaskedLM

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLM,
    "bert": NextSentence,
}


def find_objective(name: str) -> type[Objective]:
    return look_up(OBJECTIVES, name, "objective.name")
