"""What is predicted for each objective. A new kind of prediction is one module and one row."""

from pretrain.errors import UserError
from pretrain.prediction.tasks.answers import Answers
from pretrain.prediction.tasks.base import Predictor
from pretrain.prediction.tasks.masks import Masks
from pretrain.prediction.tasks.sequences import Number, OneClass, SeveralClasses
from pretrain.prediction.tasks.tags import Tags

PREDICTORS: dict[str, type[Predictor]] = {
    "cls": OneClass,
    "cls_mlm": OneClass,
    "multilabel": SeveralClasses,
    "regression": Number,
    "tagging": Tags,
    "qa": Answers,
    "mlm": Masks,
    "bert": Masks,
    "albert": Masks,
}


def predictor_for(objective: str) -> type[Predictor]:
    if objective not in PREDICTORS:
        raise UserError(
            f"The model's objective is {objective}, which has no predictions for records.",
            f"Train a head with `pretrain finetune`. There are predictions for {', '.join(PREDICTORS)}.",
        )
    return PREDICTORS[objective]
