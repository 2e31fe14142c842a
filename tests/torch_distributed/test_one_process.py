"""The layer with no runtime: promises 8 and 9, and bad input."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from syncbn_adapters import _native, torch_distributed
from syncbn_adapters._torch.step import choose
from syncbn_adapters.torch_distributed import (
    SyncBatchNorm,
    allgather,
    convert,
    describe,
    fuse,
    merge_running_stats,
    revert,
)
from syncbn_core import SyncError
from tests.rig.oracle import ALONE, assert_close, assert_unchanged, check_step, make_batch, randomise, snapshot


def test_the_public_names():
    names = [
        "SyncBatchNorm",
        "absent",
        "allgather",
        "convert",
        "describe",
        "fuse",
        "masked",
        "merge_running_stats",
        "moments",
        "recalibrate",
        "revert",
        "timings",
        "unsynced",
        "until_all_done",
    ]
    assert torch_distributed.__all__ == names


@pytest.mark.parametrize("kernel_set", ["native", "aten", "portable"])
def test_a_group_of_one(monkeypatch, kernel_set):
    monkeypatch.setenv("SYNCBN_KERNELS", kernel_set)
    layer, batch = randomise(SyncBatchNorm(3, scope=4)), make_batch(0, (4, 3, 5))
    y, _ = check_step(ALONE, layer, [batch])
    assert y.grad_fn.record.step.kernel_set == kernel_set
    stock = nn.BatchNorm1d(3)
    stock.load_state_dict(layer.state_dict())
    assert_close(layer.eval()(batch.x), stock.eval()(batch.x), 2e-5)
    assert torch.equal(allgather(batch.x, scope="global"), batch.x[None])
    merge_running_stats(layer)
    assert_unchanged(layer, snapshot(stock))


def test_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for layout in (torch.contiguous_format, torch.channels_last):
            batch = make_batch(0, (4, 20, 64, 65), residual=True)
            layer = randomise(SyncBatchNorm(20, activation="relu"))
            check_step(ALONE, layer, [batch], relu=True, arrange=lambda x, f=layout: x.contiguous(memory_format=f))
    finally:
        torch.set_num_threads(threads)


def test_the_state_dict_is_that_of_batch_norm_both_ways():
    stock, ours = randomise(nn.BatchNorm2d(3)), SyncBatchNorm(3, activation="relu", name="bn")
    ours.load_state_dict(stock.state_dict())
    assert_unchanged(ours, snapshot(stock))
    assert ours.state_dict()._metadata == stock.state_dict()._metadata


def test_an_eval_pass_survives_a_training_pass_before_its_backward():
    layer, x = SyncBatchNorm(3), torch.randn(4, 3, requires_grad=True)
    y = layer.eval()(x)
    (y + layer.train()(x).relu_()).sum().backward()
    assert x.grad.isfinite().all()


def test_meta_tensors_pass_through():
    with torch.device("meta"):
        layer = SyncBatchNorm(3)
        assert layer(torch.empty(2, 3, 4)).shape == (2, 3, 4)
    layer.to_empty(device="cpu").reset_parameters()
    check_step(ALONE, layer, [make_batch(0, (4, 3))])


def test_without_the_extension_it_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(_native, "extension", None)
    choose._say_what_is_missing.cache_clear()
    with pytest.warns(UserWarning, match="slower CPU kernels"):
        y, _ = check_step(ALONE, SyncBatchNorm(3), [make_batch(0, (4, 3))])
    assert y.grad_fn.record.step.kernel_set == "aten"
    monkeypatch.setenv("SYNCBN_KERNELS", "native")
    with pytest.raises(ValueError, match="SYNCBN_KERNELS=native cannot be met"):
        SyncBatchNorm(3)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, r"torchrun started 2 ranks.*Call torch\.distributed\.init_process_group"),
        ({"HOROVOD_SIZE": "4"}, r"horovodrun started 4 ranks.*Import from syncbn_adapters\.horovod"),
        ({"BYTEPS_LOCAL_SIZE": "2", "DMLC_NUM_WORKER": "3"}, r"bpslaunch started 6 ranks.*syncbn_adapters\.byteps"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "mpirun started 2 ranks"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "srun started 8 ranks"),
    ],
)
def test_several_ranks_without_a_runtime_may_not_train(monkeypatch, variables, remedy):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    layer, x = SyncBatchNorm(3, name="bn"), torch.randn(4, 3)
    before = snapshot(layer)
    with pytest.raises(SyncError, match=f"layer 'bn' would not be synchronised: {remedy}"):
        layer(x)
    assert_unchanged(layer, before)
    layer.eval()(x)
    monkeypatch.setenv("BYTEPS_SKIP_SYNC_BN", "1")
    check_step(ALONE, SyncBatchNorm(3), [make_batch(0, (4, 3))])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("x", "extras", "error", "words"),
    [
        (torch.ones(3), {}, ValueError, r"got 1D input of shape \(3,\); add the batch axis"),
        (torch.ones(2, 5, 3), {}, ValueError, "has 5 on axis 1; move the channels"),
        (torch.ones(2, 3, dtype=torch.uint8), {}, TypeError, "got torch.uint8 input; cast it"),
        (torch.ones(2, 3, dtype=torch.cfloat), {}, TypeError, "got torch.complex64 input"),
        (torch.ones(2, 3).to_sparse(), {}, TypeError, "to_dense"),
        (torch.ones(2, 3).numpy(), {}, TypeError, "not a tensor"),
        (torch.ones(2, 3, device="meta"), {}, ValueError, "on meta, where its input is"),
        (torch.ones(2, 3, 4), {"mask": torch.ones(2, 4)}, TypeError, "mask must be a boolean"),
        (torch.ones(2, 3, 4), {"mask": torch.ones(2, 1, 4) > 0}, ValueError, r"channel axis, \(2, 4\)"),
        (torch.ones(2, 3), {"mask": [True, False]}, TypeError, "got a list for mask="),
        (torch.ones(2, 3), {"residual": torch.ones(3)}, ValueError, r"residual of shape \(3,\)"),
        (torch.ones(2, 3), {"residual": torch.ones(2, 3).to_sparse()}, TypeError, "residual=; pass a dense"),
        (torch.ones(2, 3), {"residual": torch.ones(2, 3, dtype=torch.cfloat)}, TypeError, "complex64 residual"),
    ],
)
def test_bad_input(x, extras, error, words, training):
    layer = SyncBatchNorm(3, activation="relu").train(training)
    before = snapshot(layer)
    with pytest.raises(error, match=words):
        layer(x, **extras)
    assert_unchanged(layer, before)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"num_features": 0}, ValueError, "num_features=0"),
        ({"num_features": 2.5}, TypeError, "num_features=2.5"),
        ({"eps": -1}, ValueError, "eps=-1"),
        ({"momentum": "0.1"}, TypeError, "momentum='0.1'"),
        ({"scope": "local"}, ValueError, "unknown scope 'local'"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'; pass None, one of 'relu', "),
        ({"activation": nn.SiLU}, ValueError, "an instance of torch's own module"),
        ({"activation": type("Mine", (nn.ReLU,), {})()}, ValueError, "unknown activation Mine"),
        ({"name": 3}, TypeError, "name=3"),
        ({"process_group": [0, 1]}, TypeError, r"process_group=\[0, 1\]"),
        ({"process_group": object(), "scope": 2}, ValueError, "only one of them"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        SyncBatchNorm(**{"num_features": 3, **arguments})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_pointed_to_masks(layout):
    with pytest.raises(TypeError, match="nested tensor; pad it, and pass mask="):
        SyncBatchNorm(3)(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_allgather_takes_only_dense_tensors():
    quantised = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8)
    for value in ([1.0], torch.ones(2).to_sparse(), torch.nested.nested_tensor([torch.ones(2)]), quantised):
        with pytest.raises(TypeError, match=r"allgather got a .*; pass"):
            allgather(value, scope="global")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantised_input_is_pointed_to_revert():
    with pytest.raises(TypeError, match=r"torch\.quint8 input; call revert\(model\)"):
        SyncBatchNorm(3).eval()(torch.quantize_per_tensor(torch.ones(2, 3), 0.1, 0, torch.quint8))


@pytest.mark.parametrize(
    ("attribute", "value", "words"),
    [("eps", -1.0, "has eps=-1.0"), ("running_var", torch.ones(4), r"buffers of shapes \[\(3,\), \(4,\)\]")],
)
def test_a_converted_layer_that_is_unsound(attribute, value, words):
    layer = nn.BatchNorm1d(3)
    setattr(layer, attribute, value)
    before = snapshot(layer)
    with pytest.raises(ValueError, match=words):
        convert(layer)(torch.randn(4, 3))
    assert_unchanged(layer, before)


def test_a_misspelt_flag_stops_the_first_layer(monkeypatch):
    monkeypatch.setenv("BYTEPS_SYNC_BN_GLOBAL", "ture")
    for build in (lambda: SyncBatchNorm(3), lambda: convert(nn.BatchNorm1d(3))):
        with pytest.raises(ValueError, match="BYTEPS_SYNC_BN_GLOBAL='ture'"):
            build()


@pytest.mark.parametrize("number", [1, 2])
def test_a_model_pickled_in_any_format_still_opens(number):
    """Each file is kept as it was written. A new format adds a file of its own, and a migration."""
    stored = torch.load(Path(__file__).with_name(f"format_{number}.pt"), weights_only=False)
    model = stored["model"]
    assert "scope=2, name='fused', activation='relu'" in repr(model[2]) and "scope='global'" in repr(model[0])
    assert_close(model(stored["input"]), stored["output"], 2e-5)
    assert [type(layer).__name__ for layer in revert(model)] == [
        "BatchNorm2d",
        "SyncBatchNorm",
        "BatchNorm",
        "BatchNorm",
    ]


def test_a_pickle_from_a_newer_format_says_so():
    state = SyncBatchNorm(3).__getstate__()
    state["_syncbn"]["format"] += 1
    with pytest.raises(ValueError, match="upgrade syncbn"):
        pickle.loads(pickle.dumps(SyncBatchNorm(3))).__setstate__(state)


@pytest.mark.parametrize(
    "arguments",
    [{"momentum": value} for value in (math.nan, math.inf, -0.1, 1.5)]
    + [{"eps": math.inf}, {"affine": "no"}, {"track_running_stats": "False"}, {"bias": None}],
    ids=str,
)
def test_arguments_that_would_be_taken_for_something_else(arguments):
    [(name, value)] = arguments.items()
    with pytest.raises((TypeError, ValueError), match=f"{name}={value!r}"):
        SyncBatchNorm(3, **arguments)


def test_a_momentum_that_is_spoilt_later_spares_the_buffers():
    layer = convert(nn.BatchNorm1d(3))
    before, layer.momentum = snapshot(layer), math.nan
    with pytest.raises(ValueError, match="momentum=nan"):
        layer(torch.randn(4, 3))
    assert_unchanged(layer, before)


def test_fuse_takes_no_text_for_a_flag():
    model = convert(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()))
    with pytest.raises(TypeError, match="recompute='no' is not a bool"):
        fuse(model, recompute="no")
    assert type(model) is nn.Sequential


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_eval_mode_without_buffers_under_a_transform(transform):
    plain, x = randomise(nn.BatchNorm1d(3)).double().eval(), torch.randn(4, 3, dtype=torch.float64)
    plain.running_mean = plain.running_var = plain.num_batches_tracked = None
    assert_close(transform(convert(copy.deepcopy(plain)))(x), transform(plain)(x), 1e-12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("loaded", [False, True])
def test_a_torchscript_child_is_passed_over(loaded, tmp_path):
    x = torch.randn(4, 3)
    child = torch.jit.trace(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), x)
    if loaded:
        child.save(tmp_path / "child.pt")
        child = torch.jit.load(tmp_path / "child.pt")
    model = nn.Sequential(child, nn.BatchNorm1d(3), nn.ReLU())
    expected = model(x)
    assert_close(fuse(convert(model))(x), expected, 2e-5)
    assert [layer.activation for layer in describe(model).layers] == ["relu"]
    assert type(revert(model)) is nn.Sequential
