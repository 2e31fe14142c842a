"""What `revert` leaves where no stock class can do a layer's job. It is plain torch, so it scripts and exports."""

# No postponed annotations here: TorchScript reads them, and on Python 3.9 it needs Optional.
from typing import Any, Optional, Union

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._torch.common.activation import Activation, activate, check_activation
from .._torch.common.compat import AnyBatchNorm

__all__ = ["BatchNorm"]


class BatchNorm(AnyBatchNorm):
    """Unsynchronised batch norm for input of any rank, with the synchronised layer's mask, residual and activation."""

    def __init__(self, num_features: int, *, activation: Union[str, nn.Module, None] = None) -> None:
        own = check_activation(activation)
        super().__init__(num_features)
        self._activation, self._slope = own or ("", 0.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_relu" in vars(self):  # formats 1 and 2
            self._activation, self._slope = "relu" if vars(self).pop("_relu") else "", 0.0

    def forward(self, input: Tensor, mask: Optional[Tensor] = None, residual: Optional[Tensor] = None) -> Tensor:
        tracked = self.track_running_stats or not self.training
        y = plain_batch_norm(
            input,
            self.running_mean if tracked else None,
            self.running_var if tracked else None,
            self.num_batches_tracked if tracked else None,
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            self.momentum,
            self.eps,
            mask,
        )
        if residual is not None:
            y = y + residual
        return activate(y, self._activation, self._slope)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={str(Activation(self._activation, self._slope)) or None!r}"


def plain_batch_norm(
    x: Tensor,
    mean: Optional[Tensor],
    var: Optional[Tensor],
    counter: Optional[Tensor],
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    training: bool,
    momentum: Optional[float],
    eps: float,
    mask: Optional[Tensor],
) -> Tensor:
    factor = 0.0 if momentum is None else momentum
    if training and counter is not None:
        counter.add_(1)
        if momentum is None:
            factor = 1.0 / float(counter)
    if mask is None:
        return functional.batch_norm(x, mean, var, weight, bias, training, factor, eps)
    if training:
        rows = x.movedim(1, -1)
        valid = functional.batch_norm(rows[mask], mean, var, weight, bias, True, factor, eps)
        return torch.zeros_like(rows).index_put([mask], valid).movedim(-1, 1)
    padding = ~mask.unsqueeze(1)
    y = functional.batch_norm(x.masked_fill(padding, 0.0), mean, var, weight, bias, False, factor, eps)
    return y.masked_fill(padding, 0.0)
