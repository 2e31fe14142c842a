"""The names for whole models and loops, on a lazy device."""

import torch
from torch import nn

import syncbn
from syncbn_adapters import xla
from tests.contract.test_uneven import under
from tests.rig.moments import check_moments, parts
from tests.rig.oracle import assert_close, check_step, make_batch, randomise


def test_a_fused_model_under_masked_and_timings(replica):
    model = xla.fuse(nn.Sequential(randomise(replica.layer(name="bn")), nn.SiLU()), recompute=True)
    batches = [make_batch(rank, (3, 3, 4, 5), masked=True) for rank in replica.everyone]
    with xla.timings() as timed:
        check_step(
            replica,
            model[0],
            batches,
            activation=nn.SiLU(),
            call=lambda x, mask: under(xla.masked(model, mask), model, x),
        )
    [described] = xla.describe(model).layers
    assert (described.activation, described.ranks, list(timed.waited)) == (None, (0, 1, 2, 3), ["bn"])


def test_recalibrate_with_different_numbers_of_batches(replica):
    data = [[make_batch(rank, (3, 3, 4), seed=step).x for step in range(1 + rank % 2)] for rank in replica.everyone]
    layer = replica.layer()
    xla.recalibrate(layer, [x.to(replica.device) for x in data[replica.rank]])
    replica.end_step()
    variance, mean = torch.var_mean(torch.cat([x for own in data for x in own]).double(), (0, 2))
    assert_close(layer.running_mean, mean, 2e-5)
    assert_close(layer.running_var, variance, 2e-5)


def test_moments_and_a_layer_through_the_front_door(replica):
    tensors = parts(replica, lambda _: (4, 3), torch.float32)
    masks = [make_batch(rank, (4, 1, 3), masked=True).mask for rank in replica.everyone]
    check_moments(replica, tensors, 0, masks, call=syncbn.moments)
    layer = randomise(syncbn.SyncBatchNorm(3)).to(replica.device)
    check_step(replica, layer, [make_batch(rank, (3, 3, 4)) for rank in replica.everyone])
