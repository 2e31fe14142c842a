"""A user's own classes. The stored models name them, so they must stay here."""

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


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.inner, self.outer = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.relu = nn.ReLU()

    def forward(self, x):
        hidden = self.relu(self.inner(x))
        return self.relu(self.outer(self.conv(hidden)) + x)


def blocks():
    return nn.Sequential(NormAndActivation(3), Shortcut(), nn.Sequential(nn.BatchNorm2d(3), nn.GELU()))
