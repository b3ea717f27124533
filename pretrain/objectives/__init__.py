"""Training objectives. `base.Objective` describes their parts, and `builtin/` has a module for each."""

import pkgutil
import sys
from pathlib import Path

from pretrain.config.objective_settings import BUILTIN, ObjectiveConfig, refuse_keys, unused_keys
from pretrain.errors import UserError, brief, look_up
from pretrain.objectives.base import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    name: pkgutil.resolve_name(f"{__name__}.builtin.{path}") for name, (path, _) in BUILTIN.items()
}


def find_objective(name: str) -> type[Objective]:
    if "." not in name and ":" not in name:
        return look_up(OBJECTIVES, name, "objective.name")
    remedy = "Write module.Class, for a subclass of pretrain.Objective in the working folder or on PYTHONPATH."
    added = {str(Path.cwd())} - set(sys.path)
    sys.path.extend(added)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"objective.name: cannot import {name}: {brief(error)}", remedy) from error
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
    if not (isinstance(found, type) and issubclass(found, Objective) and found.corrupt is not Objective.corrupt):
        raise UserError(f"objective.name: {name} is not an objective with a `corrupt` method.", remedy)
    return found


def objective_of(config: ObjectiveConfig) -> type[Objective]:
    return find_objective(config.name).variant(config)


def checked_objective(config: ObjectiveConfig) -> type[Objective]:
    """The class that `config` names. A custom one may use the keys of mlm, and those of its built-in base classes."""
    found = find_objective(config.name)
    bases = ["mlm", *(name for name, builtin in OBJECTIVES.items() if issubclass(found, builtin))]
    refuse_keys(config, unused_keys(config.name) or set.intersection(*map(unused_keys, bases)))
    return found.variant(config)
