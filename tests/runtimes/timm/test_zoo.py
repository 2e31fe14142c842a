"""Networks of four libraries, fused both ways on two ranks, against themselves in one process."""

import functools

import pytest
import timm
import torch
import torchvision
import transformers
from monai.networks import nets
from torch import nn

from tests.drop_in.models import check_against_one_process

IMAGE, VOLUME = (3, 64, 64), (1, 16, 16, 16)


def of_timm(name):
    return lambda: timm.create_model(name, num_classes=7, drop_rate=0.0), IMAGE


def of_torchvision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=7, **options), IMAGE


def of_transformers(name, **options):
    config = getattr(transformers, f"{name}Config")
    return lambda: getattr(transformers, f"{name}ForImageClassification")(config(**options)), IMAGE


def of_monai(name, *arguments, **options):
    return lambda: getattr(nets, name)(*arguments, **options), VOLUME


SMALL = {"hidden_sizes": [8, 16, 32, 64], "depths": [1, 2, 2, 1], "embedding_size": 8}
NETWORKS = {
    **{
        f"timm {name}": of_timm(name)
        for name in (
            *("resnet18", "seresnext26ts", "efficientnet_b0", "tf_efficientnet_lite0", "mobilenetv3_small_100"),
            *("regnety_002", "ghostnet_100", "resnetv2_50d", "mobilevit_xxs", "repvgg_a0", "cs3darknet_focus_m"),
        )
    },
    "torchvision googlenet": of_torchvision("googlenet", aux_logits=False, init_weights=False),
    "torchvision lraspp": of_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    **{
        f"torchvision {name}": of_torchvision(name)
        for name in ("resnet50", "densenet121", "shufflenet_v2_x0_5", "mnasnet0_5", "regnet_y_400mf")
    },
    "transformers MobileNetV1": of_transformers("MobileNetV1", depth_multiplier=0.25),
    "transformers MobileNetV2": of_transformers("MobileNetV2", depth_multiplier=0.35),
    "transformers MobileViT": of_transformers("MobileViT", hidden_sizes=[16, 16, 16]),
    "transformers ResNet": of_transformers("ResNet", hidden_act="gelu", **SMALL),
    "transformers RegNet": of_transformers("RegNet", groups_width=8, hidden_act="silu", **SMALL),
    "MONAI UNet": of_monai("UNet", 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2, norm="batch", act="leakyrelu"),
    "MONAI DynUNet": of_monai("DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 16], norm_name="batch"),
    "MONAI AttentionUnet": of_monai("AttentionUnet", 3, 1, 2, (4, 8, 16), (2, 2)),
    "MONAI SegResNet": of_monai("SegResNet", init_filters=4, norm="batch"),
}
IN_CI = {"transformers MobileNetV2", "transformers ResNet", "MONAI DynUNet"}


class FirstResult(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        result = self.network(x)
        return result if torch.is_tensor(result) else next(iter(result.values()))


@pytest.mark.layout("2")
@pytest.mark.parametrize("recompute", [pytest.param(False, marks=pytest.mark.full_only), True])
@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.full_only) for name in NETWORKS]
)
def test_a_fused_network_matches_itself_for_three_steps(job, name, recompute):
    build, shape = NETWORKS[name]
    torch.manual_seed(0)
    plain = FirstResult(build()).train()
    for module in plain.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # some start at zero, which would hide their branch
            nn.init.uniform_(module.weight, 0.5, 1.5)
    wrap = functools.partial(job.api.fuse, recompute=recompute)
    model = check_against_one_process(job, plain, wrap=wrap, steps=3, tolerance=1e-8, trailing=shape)
    layers = job.api.describe(model).layers
    assert all(layer.synchronised and layer.taken_by for layer in layers) and any(layer.activation for layer in layers)
