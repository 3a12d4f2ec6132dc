"""Dropping by name and by ratio, on plain torch models."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from identities import state_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import prunus


class Layer(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, width = settings, settings.width
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, width))
        self.mix = nn.Sequential(nn.Linear(width, 12), nn.Tanh(), nn.Linear(12, width))

    def forward(self, x):
        x = x.view(len(x), -1, self.settings.width)
        x = x + self.mlp(self.norm(x))
        return x + self.mix(x)


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=4):
        super().__init__()
        torch.manual_seed(0)
        settings, self.num_layers = SimpleNamespace(width=16), depth
        self.stem = nn.Linear(4, 16)
        self.layers = nn.ModuleList(layer(settings) for _ in range(depth))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        for index in range(self.num_layers):
            x = self.layers[index](x)
        return self.head(x)


X, OTHER = torch.randn(2, 5, 4), torch.randn(3, 7, 4)


@torch.no_grad()
def scaled(model, factors):
    model = copy.deepcopy(model)
    for name, factor in factors.items():
        for parameter in model.get_submodule(name)[-1].parameters():
            parameter *= factor
    return model


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def macs(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_total_flops() // 2


def refuses(model, match, example=X, **options):
    before = state_of(model)
    with pytest.raises(prunus.PrunusError, match=match):
        prunus.drop_blocks(model, example, **options)
    assert state_of(model) == before


def test_a_branch_is_gone_and_the_result_is_that_of_zeroing_it():
    model = Net()
    zeroed, dense = scaled(model, {"layers.1.mlp": 0}), (size(model), macs(model))
    report = prunus.drop_blocks(model, X, names=["layers.1.mlp"])
    torch.testing.assert_close(model(OTHER), zeroed(OTHER))
    assert (report.params_before, report.macs_before) == dense
    assert (report.params_after, report.macs_after) == (size(model), macs(model))
    assert not any(key.startswith(("layers.1.mlp", "layers.1.norm")) for key in model.state_dict())
    assert len(prunus.analyze(model, X).blocks) == 7


@pytest.mark.parametrize(
    "names",
    [
        lambda m: ["layers.1", "layers.2"],
        lambda m: list(m.layers[1:3]),
        lambda m: "layers.[12].m*",
        lambda m: prunus.analyze(m, X).blocks[2:6],
    ],
)
def test_layers_leave_their_list_however_they_are_named(names):
    model = Net()
    first, last = model.layers[0], model.layers[3]
    report = prunus.drop_blocks(model, X, names=names(model))
    assert list(model.layers) == [first, last]
    assert model.num_layers == 2
    assert report.to_dict()["dropped_layers"] == ["layers.1", "layers.2"]


def test_a_layer_that_the_code_counts_on_stays_as_an_empty_module():
    class Fixed(Net):
        def forward(self, x):
            x = self.stem(x)
            return self.head(self.layers[1](self.layers[0](x)))

    model = Fixed(depth=2)
    want = scaled(model, {"layers.0.mlp": 0, "layers.0.mix": 0})(OTHER)
    report = prunus.drop_blocks(model, X, names="layers.0")
    torch.testing.assert_close(model(OTHER), want)
    assert size(model.layers[0]) == 0
    assert "needs a module at layers.0" in str(report)


def test_the_least_useful_go_first():
    model = scaled(Net(), {"layers.2.mix": 1e-3, "layers.0.mlp": 1e-2})
    data = torch.utils.data.DataLoader([(x, 0) for x in torch.randn(12, 5, 4)], 4)
    steps = []
    report = prunus.drop_blocks(
        model, X, ratio=0.25, data=data, progress=lambda *s: steps.append(s)
    )
    assert report.plan.dropped == ["layers.2.mix", "layers.0.mlp"]
    assert report.notes == ()
    ranking = [done for stage, done, _ in steps if stage == "Ranking blocks"]
    assert ranking == sorted(ranking)


def test_blocks_are_ranked_again_as_others_go():
    """Two copies of a branch back each other up, so each is cheap only while the other stays."""

    class Clamped(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
            for part, bias in zip(self.parts, ([5.0, 0], [5.0, 0], [0, 0.3]), strict=True):
                nn.init.zeros_(part.weight), part.bias.data.copy_(torch.tensor(bias))

        def forward(self, x):
            for part in self.parts:
                x = x + part(x)
            return x.clamp(max=1)

    report = prunus.drop_blocks(Clamped(), torch.zeros(3, 2), ratio=0.67)
    assert report.plan.dropped == ["parts.0", "parts.2"]
    assert "No data was given" in report.notes[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ratio": 0.15, "ignore": "layers.2.mix.0"}, ["layers.0.mlp"]),
        ({"ratio": 0.25, "only": "*.mlp"}, ["layers.0.mlp"]),
        ({"ratio": 0.25, "whole_layers": True}, ["layers.3.mlp", "layers.3.mix"]),
    ],
)
def test_options_narrow_what_the_ratio_counts(options, expected):
    weak = {"layers.2.mix": 1e-3, "layers.0.mlp": 1e-2, "layers.3.mlp": 0.1, "layers.3.mix": 0.1}
    assert prunus.drop_blocks(scaled(Net(), weak), X, data=[X], **options).plan.dropped == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either names"),
        ({"names": "layers.0", "ratio": 0.2}, "either names"),
        ({"names": []}, "names is empty"),
        ({"names": "layers.0.mpl"}, "Did you mean 'layers.0.mlp'"),
        ({"names": "layers.0.norm"}, "Did you mean 'layers.0.mlp'"),
        ({"names": [3]}, "a name, a glob or a module"),
        ({"names": nn.ReLU()}, "not part of this model"),
        ({"names": "layers.0", "whole_layers": True}, "go with ratio"),
        ({"ratio": 25}, "share to remove"),
        ({"ratio": 0.01}, "Use at least 0.07"),
        ({"ratio": 0.2, "kinds": "heads"}, "No block has the kind"),
        ({"ratio": 0.2, "kinds": "attention"}, "No block is selected"),
        ({"ratio": 0.2, "ignore": "nothing"}, "matches no block"),
        ({"ratio": 0.2, "data": []}, "data is empty"),
        ({"ratio": 0.2, "data": [torch.randn(2, 9)]}, "rejects batch 0"),
    ],
)
def test_bad_requests_change_nothing(options, message):
    refuses(Net(), message, **options)


def test_a_model_without_residuals_says_so():
    refuses(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), "has no blocks", ratio=0.5)


class Functional(Layer):
    def forward(self, x):
        x = x + self.mlp[2](torch.nn.functional.linear(x, self.mlp[0].weight).relu())
        return x + self.mix(x)


class Shifted(Layer):
    def forward(self, x):
        return x + (self.mlp(x) + self.norm.bias)  # the bias is zero, so no comparison would tell


class Shared(Layer):
    def forward(self, x):
        x = x + self.mlp(x)
        return x + self.mlp(x)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(Functional, "no module can be replaced"), (Shifted, "still add"), (Shared, "called 2 times")],
)
def test_blocks_that_cannot_go_are_refused_with_the_reason(layer, reason):
    model = Net(layer, depth=1)
    block = prunus.analyze(model, X).blocks[0]
    assert not block.droppable
    assert reason in block.reason
    refuses(model, reason, names=block)


class Numbered(Layer):
    def forward(self, x):
        return x + self.mlp(x) / (self.layer_idx + 1)


def test_the_comparison_catches_what_the_graph_does_not_show():
    model = Net(Numbered, depth=3)
    for index, layer in enumerate(model.layers):
        layer.layer_idx = index
        del layer.mix, layer.norm
    model = scaled(model, {"layers.0.mlp": 0.1})
    with torch.no_grad():
        want = scaled(model, {"layers.0.mlp": 0})(OTHER)
    # Removing the layer would renumber the others, so it has to stay, with its number.
    prunus.drop_blocks(model, X, names="layers.0.mlp")
    torch.testing.assert_close(model(OTHER), want)
    assert [layer.layer_idx for layer in model.layers] == [0, 1, 2]


def test_an_interrupt_while_ranking_changes_nothing():
    def interrupt(stage, done, total):
        if stage == "Ranking blocks" and done > 3:
            raise KeyboardInterrupt

    model = Net()
    before = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        prunus.drop_blocks(model, X, ratio=0.5, progress=interrupt)
    assert state_of(model) == before


@pytest.mark.parametrize("size", [16, 17, 23])
def test_a_strided_branch_drops_for_any_size_of_image(size):
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [1, 1, 1, 1]).eval()
    zeroed, other = copy.deepcopy(model), torch.randn(2, 3, 3 * size, 2 * size + 1)
    for norm in (zeroed.layer2[0].bn2, zeroed.layer4[0].bn2):
        nn.init.zeros_(norm.weight), nn.init.zeros_(norm.bias)
    prunus.drop_blocks(model, torch.randn(1, 3, size, size), names=["layer2.0", "layer4.0"])
    torch.testing.assert_close(model(other), zeroed(other))


def test_torchs_own_transformer_keeps_off_its_fused_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    zeroed, x = copy.deepcopy(model), torch.randn(2, 5, 16)
    for linear in (zeroed.layers[0].self_attn.out_proj, zeroed.layers[1].linear2):
        nn.init.zeros_(linear.weight), nn.init.zeros_(linear.bias)
    prunus.drop_blocks(model, x, names=["layers.0.self_attn", "layers.1:feed_forward"])
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        got, want = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, zeroed))
    torch.testing.assert_close(got, want)


def test_it_still_trains_under_gradient_checkpointing():
    class Checkpointed(Layer):
        def forward(self, x):
            x = x + checkpoint(self.mlp, self.norm(x), use_reentrant=True)
            return x + self.mix(x)

    model = Net(Checkpointed, depth=2)
    with pytest.warns(UserWarning, match="requires_grad"):
        prunus.drop_blocks(model, X, names="layers.0.mlp")
    model(X).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("order", [("width", "depth"), ("depth", "width"), ("width", "depth") * 2])
def test_with_width_pruning_in_any_order_it_saves_and_loads(order, tmp_path):
    model = Net(depth=5)
    for step in order:
        if step == "width":
            prunus.prune(model, X, ratio=0.25, kinds=["hidden", "residual"], round_to=1)
        else:  # layer 0 holds the record of the settings that all layers share
            prunus.drop_blocks(model, X, names=["layers.0", "layers.2.mlp"])
    assert model.stem.out_features < 16
    prunus.save(model, tmp_path)
    torch.testing.assert_close(prunus.load(tmp_path, Net(depth=5))(OTHER), model(OTHER))


def test_a_plan_goes_through_json_and_applies_to_a_copy():
    model, fresh = Net(), Net()
    before = state_of(model)
    plan = prunus.analyze(model, X).plan_without(["layers.0", "layers.2.mix"])
    assert state_of(model) == before
    loaded = prunus.Plan.from_json(plan.to_json())
    assert loaded == plan
    assert loaded.dropped == ["layers.0.mlp", "layers.0.mix", "layers.2.mix"]
    plan.apply(model), loaded.apply(fresh, X)
    torch.testing.assert_close(fresh(OTHER), model(OTHER))
    assert (loaded.params, loaded.macs) == (size(fresh), macs(fresh))
    with pytest.raises(prunus.PrunusError, match="another model"):
        loaded.apply(fresh)
    loaded.dropped.pop()
    with pytest.raises(prunus.PrunusError, match="cannot be edited"):
        loaded.apply(Net())


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("stub", {"results": [{"like": "x", "shape": [1 << 40]}], "single": True}),
        ("stub", {"results": [{"like": "x", "shape": [["x", 0, 0, "up"]]}], "single": True}),
        ("stub", {"results": "x", "single": True}),
        ("stub", {"unknown": 1}),
        ("keep_layers", {"size": 4, "keep": [1, 1]}),
        ("keep_layers", {"size": 5, "keep": [0]}),
        ("keep_entries", {"path": ["training"], "size": 4, "keep": [0]}),
    ],
)
def test_a_damaged_edit_changes_nothing(how, options):
    model = Net()
    data = json.loads(prunus.analyze(model, X).plan_without("layers.0.mix").to_json())
    data["removal"]["edits"].append({"module": "layers", "how": how, "options": options})
    before = state_of(model)
    with pytest.raises(prunus.PrunusError):
        prunus.Plan.from_json(json.dumps(data)).apply(model)
    assert state_of(model) == before
