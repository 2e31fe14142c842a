"""Finding a script's models, where it has shown us only their parameters or nothing at all."""

from __future__ import annotations

import gc

from torch import nn
from torch.optim import Optimizer

from ..common.compat import children_of, is_built


def live_models() -> list[nn.Module]:
    """The modules that no other holds. It looks at every object, which may take a tenth of a second."""
    # Not isinstance, which would wake lazy objects and dead proxies.
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and is_built(found)]
    held = {id(child) for module in modules for child in children_of(module).values()}
    return [module for module in modules if id(module) not in held]


def models_trained_by(optimizer: Optimizer) -> list[nn.Module]:
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [model for model in live_models() if not trained.isdisjoint(map(id, model.parameters()))]
