import pytest
import torch
from torch import nn

from optimgr import OptimgrError, match_shapes
from tests.oracle import assert_same


def layers(n):
    return nn.Sequential(
        nn.Linear(n, n + 1),
        nn.Embedding(n, 3),
        nn.Conv2d(n, n + 2, 3),
        nn.ConvTranspose1d(n, 2, 3),
        nn.BatchNorm2d(n),
        nn.BatchNorm1d(n, affine=False),
        nn.LayerNorm(n),
        nn.GroupNorm(2, n),
    )


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_tensors_and_size_attributes_follow(prefix):
    model, saved = layers(4), layers(6)
    before = list(model.parameters())
    match_shapes(model, saved.state_dict(prefix=prefix))
    model.load_state_dict(saved.state_dict())
    assert repr(model) == repr(saved)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_a_wrapped_model_is_resized():
    model = layers(4)
    match_shapes(nn.DataParallel(model), layers(2).state_dict())
    assert repr(model) == repr(layers(2))


def test_every_owner_of_a_tied_weight_follows():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    match_shapes(model, {"0.weight": torch.ones(7, 3)})
    assert (model[0].num_embeddings, model[1].out_features) == (7, 7)
    with pytest.raises(OptimgrError, match="tied"):
        match_shapes(model, {"0.weight": torch.ones(5, 3), "1.weight": torch.ones(6, 3)})


def test_dtype_memory_format_and_what_already_fits_stay():
    model = nn.Conv2d(2, 3, 2).to(torch.float64, memory_format=torch.channels_last)
    bias = model.bias.detach().clone()
    match_shapes(model, nn.Conv2d(5, 3, 2).state_dict())
    assert model.weight.dtype is torch.float64
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert_same(model.bias, bias, exact=True)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"weight": torch.ones(5, 2), "bias": torch.ones(5, 1)}, "Cannot resize 'bias'"),
        ({"model": {}, "optimizer": {}}, "None of the keys"),
        ("model.pt", "state dict"),
    ],
)
def test_a_refusal_changes_nothing(saved, message):
    model = nn.Linear(2, 3)
    with pytest.raises(OptimgrError, match=message):
        match_shapes(model, saved)
    assert model.weight.shape == (3, 2)
