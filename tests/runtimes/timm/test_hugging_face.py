"""The recipes for Hugging Face's Trainer and Accelerate, and for padded speech."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.rig.oracle import assert_close, joined_norm, make_batch, randomise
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


@contextlib.contextmanager
def launched(job):
    as_under_torchrun(job)
    try:
        yield
    finally:  # Accelerate keeps its settings for the whole process
        AcceleratorState._reset_state(reset_partial_state=True)


def test_trainer(job, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    reference = transformers.ResNetForImageClassification(config).double()
    model = copy.deepcopy(reference)
    images, labels = make_batch(0, (8, 3, 16, 16), torch.float64).x, torch.arange(8) % 2
    with launched(job):
        args = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            report_to="none",
            per_device_train_batch_size=4,  # so each step has all the images, however they are shuffled
            num_train_epochs=3,
            optim="sgd",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            average_tokens_across_devices=False,  # it would double a loss that is a mean already
        )
        dataset = [{"pixel_values": image, "labels": label} for image, label in zip(images, labels)]
        run_recipe("Hugging Face Trainer", model=model, args=args, dataset=dataset)

    optimizer = torch.optim.SGD(reference.parameters(), lr=LEARNING_RATE)
    for _ in range(3):
        optimizer.zero_grad()
        reference(images, labels=labels).loss.backward()
        optimizer.step()
    assert_same_state(model, reference)
    job.share()  # rank 0 has saved
    loaded = transformers.ResNetForImageClassification.from_pretrained(tmp_path)
    assert_same_state(loaded, reference)
    assert list(map(type, loaded.modules())) == list(map(type, reference.modules()))


def test_accelerate(job):
    model, steps = Network(), [samples(job.everyone, seed) for seed in range(3)]
    loader = DataLoader(TensorDataset(*map(torch.cat, zip(*steps))), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    with launched(job):
        run_recipe("Accelerate", model=model, optimizer=optimizer, loader=loader, criterion=nn.MSELoss())
    assert_same_state(model, train(Network(), steps))


CLIPS = [[100, 61], [37, 80]]  # the samples in each clip of each rank
PADDINGS = [8, 13, 200]  # samples after a rank's longest clip; 8 make the two frames that the convolution reads


def conformer():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    front = {"conv_dim": [4, 4], "conv_kernel": [4, 2], "conv_stride": [2, 2], "feat_extract_norm": "layer"}
    dropouts = ("hidden_dropout", "activation_dropout", "attention_dropout", "conformer_conv_dropout", "mask_time_prob")
    config = transformers.Wav2Vec2ConformerConfig(
        **sizes,
        **front,
        **dict.fromkeys(dropouts, 0.0),
        conv_depthwise_kernel_size=5,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.3,
    )
    model = transformers.Wav2Vec2ConformerModel(config).double().train()
    for layer in model.encoder.layers:
        randomise(layer.conv_module.batch_norm)
    return model


def speech(ranks, padding):
    clips = [make_batch(rank, (length,), torch.float64).x for rank in ranks for length in CLIPS[rank]]
    values = nn.functional.pad(nn.utils.rnn.pad_sequence(clips, batch_first=True), (0, padding))
    return {"input_values": values, "attention_mask": (values != 0).long()}


def valid_frames(model, batch, length):
    return torch.arange(length) < model._get_feat_extract_output_lengths(batch["attention_mask"].sum(1))[:, None]


def valid_outputs(model, batch, output):
    """One tensor for each clip."""
    states = output.last_hidden_state
    return [clip[valid] for clip, valid in zip(states, valid_frames(model, batch, states.shape[1]))]


def speech_in_one_process():
    """The model after forward and backward on all clips, with the oracle for its norms, and its valid outputs."""
    model, batch = conformer(), speech([0, 1], PADDINGS[0])
    model.config.layerdrop = 0

    def oracle(norm, x):
        norm.num_batches_tracked += 1
        mask = valid_frames(model, batch, x.shape[2])
        return joined_norm([x], [mask], [norm.weight], [norm.bias], norm.running_mean, norm.running_var)[0]

    for layer in model.encoder.layers:
        layer.conv_module.batch_norm.forward = functools.partial(oracle, layer.conv_module.batch_norm)
    outputs = valid_outputs(model, batch, model(**batch))
    torch.cat(outputs).sin().sum().backward()
    return model, outputs


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_padded_speech_does_not_depend_on_the_padding(job, checkpointing):
    reference, expected = speech_in_one_process()
    for padding in PADDINGS:
        model, batch = conformer(), speech([job.rank], padding)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        outputs = torch.cat(
            valid_outputs(model, batch, run_recipe("Padded speech", model=model, batch=batch)["output"])
        )
        assert_close(outputs, torch.cat(expected[2 * job.rank :][:2]), TOLERANCE, f"the output, padded by {padding}")

        outputs.sin().sum().backward()  # after the block has ended
        assert_same_state(model, reference)
        shares = job.share({name: parameter.grad for name, parameter in model.named_parameters()})
        for name, parameter in reference.named_parameters():
            if parameter.grad is not None:
                assert_close(sum(share[name] for share in shares), parameter.grad, TOLERANCE, f"the gradient of {name}")


def test_padded_speech_depends_on_the_padding_without_masked(job):
    model = job.api.convert(conformer(), scope="global")
    model.config.layerdrop = 0
    batches = [speech([job.rank], padding) for padding in (PADDINGS[0], PADDINGS[-1])]
    short, long = (torch.cat(valid_outputs(model, batch, model(**batch))) for batch in batches)
    assert (short - long).abs().max() > 0.1


def test_with_the_convolutions_input_zeroed_even_no_padding_gives_the_same(job):
    outputs = []
    for padding in (0, 4, 200):
        model, batch = conformer(), speech([job.rank], padding)

        def zero_the_padding(convolution, inputs, model=model, batch=batch):
            return inputs[0] * valid_frames(model, batch, inputs[0].shape[2])[:, None]

        for layer in model.encoder.layers:
            layer.conv_module.depthwise_conv.register_forward_pre_hook(zero_the_padding)
        output = run_recipe("Padded speech", model=model, batch=batch)["output"]
        outputs.append(torch.cat(valid_outputs(model, batch, output)))
        assert_close(outputs[-1], outputs[0], TOLERANCE, f"the output, padded by {padding}")
