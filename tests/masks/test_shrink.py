"""What shrink removes, what it keeps, and what it says."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import prunus
from prunus.masks.removable import RemovableUnits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VECTORS, IMAGES = (
    torch.linspace(-2, 2, 20).view(5, 4),
    torch.linspace(-9, 9, 384).sin().view(2, 3, 8, 8),
)


def mlp(*widths, bias=True):
    layers = [nn.Linear(a, b, bias) for a, b in zip((4, *widths), (*widths, 2), strict=True)]
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Sigmoid())))[:-1]


def zero(tensor, units, dim=0):
    tensor.data.movedim(dim, 0)[units] = 0


def rows(layer, gone):
    mask = torch.ones_like(layer.weight)
    mask[gone] = 0
    return {"weight": mask}


def shrunk(model, x, other=None, **options):
    """Shrinks by the model's zeros, and compares on inputs that shrink has not seen."""
    other = torch.randn_like(x) if other is None else other
    want = model.eval()(other)
    report = prunus.shrink(model, x, **options)
    torch.testing.assert_close(model(other), want, atol=1e-5, rtol=1e-4)
    return report


def unchanged(model, before):
    return list(model.state_dict()) == list(before) and all(
        torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items()
    )


class Calls(nn.ModuleDict):
    def __init__(self, function, **layers):
        super().__init__(layers)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def test_units_that_nothing_feeds_or_reads_go():
    model = mlp(8)
    zero(model[0].weight, [1, 2])
    zero(model[2].weight, [5], dim=1)
    assert shrunk(model, VECTORS).plan.keep == {"0": [0, 3, 4, 6, 7]}


def test_uselessness_travels_both_ways_through_several_layers():
    model = mlp(4, 4, 4)
    # Unit 0 of each layer hears only the one before, and unit 3 speaks only to the one after.
    zero(model[0].weight, [0])
    for layer in model[2], model[4]:
        layer.weight.data[0, 1:] = 0
        layer.weight.data[:3, 3] = 0
    zero(model[6].weight, [3], dim=1)
    assert shrunk(model, VECTORS).plan.keep == {"0": [1, 2], "2": [1, 2], "4": [1, 2]}


def test_a_shift_goes_into_the_next_batch_norm():
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 4, 2, bias=False), nn.BatchNorm2d(4)),
    )
    nn.init.uniform_(model[1].bias, 0.5, 1)
    zero(model[0].weight, [0])
    zero(model[1].weight, [4])
    report = shrunk(model, IMAGES, torch.randn(1, 3, 11, 13))
    assert report.plan.keep == {"0": [1, 2, 3, 5]}
    assert model[4].bias is None and model[5].running_mean.all()


def test_a_constant_goes_into_a_bias_that_is_added_by_hand():
    model = Calls(
        lambda m, x: m.a(x).sigmoid() @ m.b.weight.T + m.b.bias,
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 2),
    )
    zero(model.a.weight, [1])
    assert shrunk(model, VECTORS).plan.keep == {"a": [0, 2, 3]}


@pytest.mark.parametrize("size", [1, 8])
def test_constants_before_zero_padding_go_only_on_request(size):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))
    zero(model[0].weight, [0, 1])
    model[0].bias.data[:2] = torch.tensor([-1.0, 1.0])
    with pytest.warns(UserWarning, match="zero padding at 2.*exact=False"):
        report = shrunk(model, IMAGES[..., :size, :size], IMAGES)
    assert report.plan.keep == {"0": [1, 2, 3]}
    want = model(IMAGES).detach()
    report = prunus.shrink(model, IMAGES, exact=False)
    got = model(IMAGES).detach()
    assert model[0].out_channels == 2
    torch.testing.assert_close(got[..., 1:-1, 1:-1], want[..., 1:-1, 1:-1])
    assert report.output_change == pytest.approx(float((got - want).abs().max() / want.abs().max()))
    assert report.to_dict()["output_change"] > 0.01


def test_units_under_a_norm_go_only_on_request():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    zero(model[0].weight, [0, 1])
    with pytest.warns(UserWarning, match="free nothing(.|\n)*layer_norm.*exact=False"):
        assert "layer_norm" in shrunk(model, VECTORS).left_alone["0"]
    assert prunus.shrink(model, VECTORS, exact=False).plan.keep == {"0": [2, 3, 4, 5, 6, 7]}


def test_no_bias_is_ever_added():
    model = mlp(4, bias=False)
    zero(model[0].weight, [0])
    with pytest.warns(UserWarning, match="no bias"):
        assert not shrunk(model, VECTORS).plan.keep


def test_a_sum_over_tokens_is_not_a_constant():
    model = Calls(lambda m, x: m.b(m.a(x).sum(0)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    zero(model.a.weight, [0, 1])
    zero(model.a.bias, [0])
    with pytest.warns(UserWarning, match="exact=False"):
        assert shrunk(model, VECTORS, torch.randn(9, 4)).plan.keep == {"a": [1, 2, 3]}


def test_a_layer_that_runs_twice_folds_only_what_both_calls_agree_on():
    model = Calls(
        lambda m, x: m.c(m.a(x)) * m.c(m.b(x)),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
        c=nn.Linear(4, 2),
    )
    for layer in model.a, model.b:
        zero(layer.weight, [0, 1])
        layer.bias.data[0] = 0.5
    with pytest.warns(UserWarning, match="bias of its own"):
        assert shrunk(model, VECTORS).plan.keep == {"a": [1, 2, 3]}


def test_state_that_the_model_updates_is_not_a_constant():
    def step(m, x):
        old = m.state.clone()
        m.state.add_(m.a(x).mean(0))
        return m.c(m.b(x) + old)

    model = Calls(step, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 2))
    model.register_buffer("state", torch.zeros(4))
    zero(model.b.weight, [0])
    with pytest.warns(UserWarning, match="disagree"):
        assert not prunus.shrink(model, VECTORS).plan.keep


@pytest.mark.parametrize("fused", [True, False])
def test_a_head_with_constant_values_goes(fused):
    def attend(m, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 2)).transpose(0, 1) for layer in (m.q, m.k, m.v))
        sdpa = nn.functional.scaled_dot_product_attention
        mixed = sdpa(q, k, v) if fused else (q @ k.mT).softmax(-1) @ v
        return m.o(mixed.transpose(0, 1).flatten(1))

    model = Calls(attend, **{name: nn.Linear(4, 6) for name in "qkv"}, o=nn.Linear(6, 2))
    zero(model.v.weight, [2, 3])
    assert list(shrunk(model, VECTORS, torch.randn(7, 4)).plan.keep.values()) == [[0, 2]]


def test_coupled_layers_that_disagree_are_named():
    model = Calls(
        lambda m, x: m.c(m.a(x) + m.b(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 2)
    )
    zero(model.a.weight, [0, 1])
    zero(model.b.weight, [0])
    with pytest.warns(UserWarning, match="less than(.|\n)*a.weight masks units that b keeps"):
        assert shrunk(model, VECTORS).plan.keep == {"a": [1, 2, 3]}


def test_tied_halves_keep_every_live_unit():
    def gated(m, x):
        first, second = m.a(x).chunk(2, -1)
        return m.b(first) + m.c(second)

    model = Calls(gated, a=nn.Linear(4, 8), b=nn.Linear(4, 2), c=nn.Linear(4, 2))
    zero(model.a.weight, [0, 1, 2, 7])
    with pytest.warns(UserWarning, match="tied to"):
        shrunk(model, VECTORS)
    assert model.a.out_features == 6


def test_widths_round_up():
    model = mlp(16)
    zero(model[0].weight, list(range(11)))
    with pytest.warns(UserWarning, match="rounded up"):
        shrunk(model, VECTORS, round_to=4)
    assert model[0].out_features == 8


def test_widths_round_as_those_of_prune_only_on_request():
    model = mlp(300)
    zero(model[0].weight, list(range(27)))
    with pytest.warns(UserWarning, match="rounded up"):
        shrunk(model, VECTORS, round_to=None)
    assert model[0].out_features == 288
    shrunk(model, VECTORS)
    assert model[0].out_features == 273


@pytest.mark.parametrize(
    ("mask", "told"),
    [
        (lambda m: None, "No channel is masked"),
        (lambda m: m[0].weight.data[:4].fill_diagonal_(0), "4 zeros in 0.weight are unstructured"),
        (lambda m: zero(m[2].weight, [0]), "2.weight are frozen.*model's output"),
        (lambda m: m[2].weight.data.zero_(), "drop_blocks"),
    ],
)
def test_zeros_that_free_nothing_are_explained(mask, told):
    model = mlp(8)
    mask(model)
    with pytest.warns(UserWarning, match=told) as caught:
        report = shrunk(model, VECTORS)
    assert report.params_after == report.params_before
    assert report.notes[0] in str(caught[0].message)


@pytest.mark.parametrize("form", ["dict", "torch", "safetensors", "flat"])
def test_nni_masks_from_a_dict_or_a_file(form, tmp_path):
    model = mlp(8)
    masks = {"0": {**rows(model[0], [0, 7]), "bias": None}, "2": {"weight": None}}
    masked = copy.deepcopy(model)
    zero(masked[0].weight, [0, 7])
    torch.save(masks, tmp_path / "masks.pth")
    prunus.save_masks(masks, tmp_path / "masks.SafeTensors")
    sources = {
        "dict": masks,
        "torch": str(tmp_path / "masks.pth"),
        "safetensors": tmp_path / "masks.SafeTensors",
        "flat": {"0.weight": masks["0"]["weight"].bool()},
    }
    prunus.shrink(model, VECTORS, masks=sources[form])
    assert model[0].out_features == 6
    torch.testing.assert_close(model(VECTORS), masked(VECTORS))


def test_live_torch_masks_become_a_plain_model():
    model = mlp(8)
    torch_prune.ln_structured(model[0], "weight", 0.5, n=2, dim=0)
    torch_prune.l1_unstructured(model[2], "bias", 1)
    shrunk(model, VECTORS)
    assert model[0].weight.shape == (4, 4)
    assert sorted(copy.deepcopy(model).state_dict()) == ["0.bias", "0.weight", "2.bias", "2.weight"]


def test_the_plan_and_the_checkpoint_serve_other_models(tmp_path):
    model = mlp(8)
    zero(model[0].weight, [0])
    report = shrunk(model, VECTORS)
    assert report.plan.apply(mlp(8)).params_after == report.params_after
    prunus.save(model, tmp_path)
    assert torch.equal(prunus.load(tmp_path, mlp(8))(VECTORS), model(VECTORS))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"0": {"weight": torch.ones(4, 8)}}, r"0.weight is \(4, 8\).*\(8, 4\)"),
        ({"9": {"weight": torch.ones(8, 4)}}, "'9', which is no module"),
        ({"0": {"gamma": torch.ones(8)}}, "0.gamma"),
        ({"0": {"_output_0": torch.ones(8)}}, "activation"),
        ({"0": {"weight": torch.zeros(8, 4)}}, "0.weight would empty"),
        ({"0": {"weight": torch.full((8, 4), 0.5)}}, "other than 0 and 1"),
        ({"0": {"weight": "all"}}, "no tensor"),
        ([torch.ones(8, 4)], "the form"),
        ("absent.pth", "absent.pth"),
        (
            {
                "0": {"weight": (torch.arange(8) < 4)[:, None].expand(8, 4)},
                "2": {"weight": (torch.arange(8) >= 4).expand(2, 8)},
            },
            "0.weight, 2.weight would empty 0",
        ),
    ],
)
def test_bad_masks_are_named_and_change_nothing(masks, message):
    model = mlp(8)
    torch_prune.l1_unstructured(model[2], "bias", 1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.shrink(model, VECTORS, masks=masks)
    assert unchanged(model, before) and torch_prune.is_pruned(model)


def test_a_mask_file_is_never_unpickled(tmp_path):
    torch.save({"0": {"weight": nn.ReLU()}}, tmp_path / "masks.pth")
    with pytest.raises(prunus.PrunusError, match="unpickles nothing else"):
        prunus.load_masks(tmp_path / "masks.pth")


def test_a_wrong_result_is_caught_and_rolled_back(monkeypatch):
    model = mlp(8)
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(RemovableUnits, "new_values", lambda self, keep: {})
    with pytest.raises(prunus.PrunusError, match="differs from the masked"):
        prunus.shrink(model, VECTORS, masks={"0": rows(model[0], [0, 1])})
    assert unchanged(model, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_and_mode_stay(dtype):
    model = mlp(8).to(dtype).train()
    with torch.inference_mode():
        prunus.shrink(model, VECTORS.to(dtype), masks={"0": rows(model[0], [0])})
    assert model.training and model[2].bias.dtype == dtype and model[2].in_features == 7
    model(VECTORS.to(dtype)).sum().backward()


def test_weights_that_are_cast_or_looked_up():
    def forward(m, x):
        hidden = nn.functional.linear(x, m.a.weight.type_as(x)).relu()
        return sum(hidden @ m.stack[index] for index in x[:1, 0].gt(0).long())

    model = Calls(forward, a=nn.Linear(4, 6, bias=False))
    model.stack = nn.Parameter(torch.randn(2, 6, 3))
    zero(model.a.weight, [0])
    zero(model.stack, [1], dim=1)
    model.stack.data[0, 2] = 0  # the example shows only this one of the two
    with pytest.warns(UserWarning, match="unstructured"):
        assert shrunk(model, VECTORS, -VECTORS).plan.keep == {"a": [2, 3, 4, 5]}
