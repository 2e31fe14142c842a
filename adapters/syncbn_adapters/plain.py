"""What `revert` leaves where no stock class can do a layer's job. It is plain torch, so it scripts and exports."""

from ._torch.common.plain import BatchNorm

__all__ = ["BatchNorm"]
