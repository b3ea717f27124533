"""One module an objective."""

import pkgutil
import sys
from pathlib import Path

from pretrain.errors import UserError, brief, look_up
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin import (
    albert,
    bart,
    bert,
    cls,
    electra,
    gsg,
    lm,
    mlm,
    mt,
    prefixlm,
    regression,
    t5,
    tagging,
)

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": mlm.MaskedLM,
    "bert": bert.NextSentence,
    "albert": albert.SentenceOrder,
    "electra": electra.ReplacedTokenDetection,
    "cls": cls.Classification,
    "cls_mlm": cls.ClassificationAndMaskedLM,
    "regression": regression.Regression,
    "tagging": tagging.Tagging,
    "lm": lm.CausalLM,
    "bilm": lm.TwoWayLM,
    "prefixlm": prefixlm.PrefixLM,
    "mt": mt.Translation,
    "t5": t5.SpanCorruption,
    "gsg": gsg.GapSentences,
    "bart": bart.Denoising,
}


def find_objective(name: str) -> type[Objective]:
    if "." not in name and ":" not in name:
        return look_up(OBJECTIVES, name, "objective.name")
    remedy = "Write module.Class, for a subclass of pretrain.Objective in the working folder or on PYTHONPATH."
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"objective.name: cannot import {name}: {brief(error)}", remedy) from error
    if not (isinstance(found, type) and issubclass(found, Objective) and found.corrupt is not Objective.corrupt):
        raise UserError(f"objective.name: {name} is not an objective with a `corrupt` method.", remedy)
    return found
