"""A run's stages without the run, for tests that look at what one of them builds."""

from types import SimpleNamespace

from pretrain import distributed
from pretrain.build.data import learn_classes, load_data
from pretrain.build.inputs import resolve_inputs
from pretrain.build.model import prepare_model
from pretrain.build.settings import resolve
from pretrain.build.starting_point import StartingPoint, find_start
from pretrain.engine.model_transform import ModelTransform


def inputs_of(experiment, model_name="bert-tiny"):
    return learn_classes(resolve_inputs(experiment, StartingPoint(model_name)))


def data_of(experiment, model_name="bert-tiny"):
    return load_data(experiment, inputs_of(experiment, model_name))


def set_up(experiment):
    ranks = distributed.join("cpu")
    settings, start = resolve(experiment, ranks), find_start(experiment)
    experiment, inputs = settings.experiment, inputs_of(experiment, start.model_name)
    model, data = prepare_model(settings, start, inputs, ModelTransform(), ranks).packed, load_data(experiment, inputs)
    return SimpleNamespace(
        experiment=experiment, settings=settings.engine, ranks=ranks, inputs=inputs, model=model, data=data
    )
