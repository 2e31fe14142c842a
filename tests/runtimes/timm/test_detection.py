"""The recipes for detection and segmentation, and torchvision's Mask R-CNN."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from mmengine import Config
from mmengine.model import BaseModel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.ops import MultiScaleRoIAlign, roi_align

import syncbn
from tests.rig.oracle import assert_close, make_batch
from tests.runtimes.timm.recipes import (
    LEARNING_RATE,
    TOLERANCE,
    Network,
    as_under_torchrun,
    assert_same_state,
    run_recipe,
    samples,
    train,
)

pytestmark = pytest.mark.layout("2")


class Regressor(BaseModel):
    """With `norm_eval`, as in MMDetection's backbones."""

    def __init__(self, norm_eval):
        super().__init__()
        self.blocks, self.norm_eval = Network().blocks, norm_eval

    def train(self, mode=True):
        super().train(mode).blocks[0][1].train(mode and not self.norm_eval)
        return self

    def forward(self, x, target=None, mode="tensor"):
        return self.blocks(x) if target is None else {"loss": nn.functional.mse_loss(self.blocks(x), target)}


class Rows(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(*samples([0, 1]))


@pytest.mark.parametrize(("sync_bn", "norm_eval"), [(None, False), (None, True), ("torch", False)])
def test_mmengines_runner(job, tmp_path, sync_bn, norm_eval):
    as_under_torchrun(job)
    loader = {"dataset": {"type": f"{__name__}.Rows"}, "batch_size": 4, "collate_fn": {"type": "default_collate"}}
    options = {
        "model": {"type": f"{__name__}.Regressor", "norm_eval": norm_eval},
        "sync_bn": sync_bn,
        "train_dataloader": {**loader, "sampler": {"type": "DefaultSampler"}},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": LEARNING_RATE}},
        "train_cfg": {"by_epoch": True, "max_epochs": 3},
        "model_wrapper_cfg": {"device_ids": None},
        "launcher": "pytorch",
        "work_dir": str(tmp_path),
    }
    model = run_recipe("Detection and segmentation", cfg=Config(options))["runner"].model.module
    reference = train(Regressor(norm_eval).train(), [samples([0, 1])] * 3)
    assert_same_state(model, reference)


def test_a_rank_with_no_regions(job):
    torch.manual_seed(0)
    reference = MaskRCNNHeads(3, [4, 4], 1, norm_layer=nn.BatchNorm2d).double()
    head = DistributedDataParallel(syncbn.convert(copy.deepcopy(reference)))
    boxes, targets = torch.tensor([[0, 1, 1, 6, 6], [1, 2, 0, 7, 5.0]]).double(), torch.rand(2, 4, 7, 7).double()
    features, first = (make_batch(rank, (2, 3, 8, 8), torch.float64).x.requires_grad_() for rank in (job.rank, 0))
    own = slice(2 if job.rank == 0 else 0)
    run_recipe("An empty RoI head")["mask_loss"](head, features, boxes[own], targets[own]).backward()

    nn.functional.binary_cross_entropy_with_logits(reference(roi_align(first, boxes, 7)), targets).backward()
    assert_same_state(head.module, reference)
    assert_close(features.grad, first.grad * (job.rank == 0), TOLERANCE)
    for ours, expected in zip(head.parameters(), reference.parameters()):
        assert_close(ours.grad * job.size, expected.grad, TOLERANCE)


def test_mask_r_cnn_trains_while_one_rank_sees_no_object(job):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.ReLU())
    backbone.out_channels = 8
    model = MaskRCNN(
        backbone,
        num_classes=2,
        min_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=MaskRCNNHeads(8, [256], 1, norm_layer=nn.BatchNorm2d),
    )
    with syncbn.patch(convert=True, fuse=True):
        wrapper = DistributedDataParallel(model)
    objects, norm, seen = 1 - job.rank, model.roi_heads.mask_head[0][1], []
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 40]])[:objects],
        "labels": torch.ones(objects, dtype=torch.int64),
        "masks": torch.ones(objects, 64, 64, dtype=torch.uint8),
    }
    sum(wrapper([torch.rand(3, 64, 64) + job.rank], [target]).values()).backward()
    regions = job.share(seen[0])
    assert len(regions[0]) > 0 == len(regions[1])
    assert_close(norm.running_mean, 0.1 * regions[0].double().mean((0, 2, 3)), 1e-5)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_segmentation_network_goes_to_onnx(job, tmp_path):
    model, path = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3), tmp_path / "model.onnx"
    with syncbn.patch(fuse=True):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    example = make_batch(job.rank, (2, 3, 64, 64)).x
    model(example)["out"].sum().backward()
    run_recipe("ONNX", model=model, example=example, path=path)
    if job.rank == 0:
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        session = onnxruntime.InferenceSession(path)
        [output] = session.run(None, {session.get_inputs()[0].name: example.numpy()})
        assert_close(torch.from_numpy(output), model.eval()(example)["out"], 1e-5)
