"""The norms of the models that are training, at one moment. It holds no model, and so may outlive the job."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from torch import nn

from syncbn_core.message import Identity

from ..call.names import modules_by_name
from ..convert.classes import others_layer
from ..convert.model import is_frozen
from ..fuse.fusion import IN_A_GRAPH
from ..layer.module import SyncBatchNorm
from ..tools.describe import LayerDescription, describe_layer


class Norm(NamedTuple):
    description: LayerDescription
    identity: Identity | None  # of a layer of ours
    trains: bool  # on batch statistics, and not through another library's synchronised layer
    is_fused: bool

    @property
    def is_compiled(self) -> bool:
        """Known only for one that is fused."""
        return IN_A_GRAPH in (self.description.taken_by or "")


class Model(NamedTuple):
    name: str
    norms: list[Norm]


def is_training(model: nn.Module) -> bool:
    """Whether it has a gradient, or a layer of ours that has taken a step in the job that is running."""
    states = [module._syncbn for module in model.modules() if isinstance(module, SyncBatchNorm)]
    plans = [plan for state in states for plan in state.plans]
    if plans:
        return any(plan.runtime.world() is plan.world for plan in plans)
    return any(parameter.is_leaf and parameter.grad is not None for parameter in model.parameters())


def survey(models: list[nn.Module]) -> list[Model]:
    """A layer that two models share counts once, in the larger."""
    surveyed = []
    seen: set[nn.Module] = set()
    for modules in sorted((list(modules_by_name(model)) for model in models), key=len, reverse=True):
        norms = [_norm(name, module) for name, _, module in modules if module not in seen]
        seen.update(module for _, _, module in modules)
        inside_wrappers = [module for name, _, module in modules if not name][-1]
        surveyed.append(Model(type(inside_wrappers).__name__, [norm for norm in norms if norm is not None]))
    return [model for model in surveyed if model.norms]


def _norm(name: str, module: nn.Module) -> Norm | None:
    state = module._syncbn if isinstance(module, SyncBatchNorm) else None
    description = describe_layer((state and state.name) or name, module)
    if description is None:
        return None
    if state is None:
        return Norm(description, None, module.training and not (is_frozen(module) or others_layer(type(module))), False)
    return Norm(description, state.identity, module.training, state.fusion is not None)


def summary(models: list[Model], converts: bool) -> str:
    """In one line. `converts` says whether the run has --convert."""
    norms = [norm for model in models for norm in model.norms]
    ours = [norm.description for norm in norms if norm.identity is not None and norm.trains]
    pooled = Counter(
        (len(own.ranks), own.transport) for own in ours if own.synchronised and own.ranks and own.transport
    )
    alone = Counter(own.reason or "" for own in ours if not own.synchronised)
    plain = sum(norm.identity is None and norm.trains for norm in norms)

    parts = [f"{_count(n, 'layer', 'pool')} {ranks} ranks over {way}" for (ranks, way), n in pooled.items()]
    parts += [f"{_count(n, 'layer', 'train')} alone, {'each ' * (n > 1)}because {why}" for why, n in alone.items()]
    if fused := [norm.description for norm in norms if norm.is_fused and norm.trains and not norm.is_compiled]:
        parts.append(f"{sum(own.activation is not None for own in fused)} of {len(fused)} joined an activation")
    if compiled := sum(norm.is_compiled and norm.trains for norm in norms):
        parts.append(f"torch.compile does the fusing for {compiled}")
    if plain or ours:
        parts.append(f"{_count(plain, 'plain norm', 'train')} alone")
    else:
        parts.append("no batch norm that it can see is training")
    remedies = [] if pooled else [_REMEDIES[key] for key in _REMEDIES if any(key in reason for reason in alone)]
    if plain:
        remedies.append(_BEYOND_CONVERT if converts else "To synchronise plain norms, add --convert after `run`.")
    return " ".join([f"{'' if pooled else 'nothing is synchronised: '}{'; '.join(parts)}.", *remedies])


_BEYOND_CONVERT = (
    "--convert takes torch's batch norms in a model that DDP or FSDP wraps, or that Horovod's or BytePS's optimizer "
    "trains. For others, see syncbn.convert."
)
_REMEDIES = {
    "BYTEPS_SKIP_SYNC_BN": "Unset that variable.",
    "no other rank": "Start more ranks, or choose a wider scope, as with SYNCBN_SCOPE=global.",
}


def _count(number: int, noun: str, verb: str) -> str:
    return f"{number} {noun}s {verb}" if number > 1 else f"{number or 'no'} {noun} {verb}s"
