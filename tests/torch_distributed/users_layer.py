"""A user's own class. format_1_classes.pt names it, so it must stay here."""

from torch import nn


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class NormAndActivation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.activation = nn.BatchNorm2d(width), nn.SiLU()

    def forward(self, x):
        return self.activation(self.norm(x))
