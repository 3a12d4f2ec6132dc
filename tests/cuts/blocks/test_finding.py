"""Which branches are blocks, and what is said about each."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from corpus import CASES
from torch import nn

import prunus


class Wired(nn.Module):
    """A stem, the given wiring of the given parts, and a head."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.stem, self.head, self.wiring = nn.Linear(4, 8), nn.Linear(8, 2), wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.wiring(self, self.stem(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT).softmax(-1) @ v)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def blocks_of(wiring, **parts):
    return prunus.analyze(Wired(wiring, **parts), torch.randn(2, 5, 4)).blocks


def kinds(analysis):
    return dict(Counter(block.kind for block in analysis.blocks))


def test_a_block_knows_its_modules_groups_and_cost():
    (block,) = blocks_of(lambda m, x: x + m.mlp(m.norm(x)), norm=nn.LayerNorm(8), mlp=mlp())
    assert block == prunus.Block(
        name="mlp",
        kind="feed_forward",
        layer=None,
        modules=("norm", "mlp"),
        groups=("mlp.0",),
        params=16 + (8 * 16 + 16) + (16 * 8 + 8),
        macs=10 * 2 * 8 * 16,
        droppable=True,
    )


def test_a_needless_cast_of_the_stream_does_not_keep_a_norm_out_of_its_block():
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.to(torch.float32))

    model = Wired(lambda m, x: x + m.mlp(m.norm(x)), norm=Norm(8), mlp=mlp())
    prunus.drop_blocks(model, torch.randn(2, 4), names="mlp")
    assert {key.split(".")[0] for key in model.state_dict()} == {"stem", "head"}


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: (y := x + m.a(x)) + m.f(y),
        lambda m, x: m.f(y := m.a(x) + x).add_(y),
        lambda m, x: x + m.a(x) + m.f(x),
        lambda m, x: m.a(x) + m.f(x) + x,
        lambda m, x: x + F.dropout(m.a(x) + m.f(x), 0.0),
        lambda m, x: torch.addcmul(y := 0.5 * x + m.a(x), y.mean(1, keepdim=True), m.f(y)),
    ],
)
def test_serial_and_parallel_branches_are_told_apart_and_dropped(wiring):
    model, x = Wired(wiring, a=Attention(), f=mlp()), torch.randn(2, 5, 4)
    found = {block.name: block.kind for block in prunus.analyze(model, x).blocks}
    assert found == {"a": "attention", "f": "feed_forward"}
    nn.init.zeros_(model.f[2].weight), nn.init.zeros_(model.f[2].bias)
    other = torch.randn(3, 7, 4)
    want = model(other)
    prunus.drop_blocks(model, x, names="f")
    torch.testing.assert_close(model(other), want)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.f(x) + m.g(x),  # neither is a shortcut
        lambda m, x: m.lone(x) + m.f[2](m.f[0](x)),  # an adapter
        lambda m, x: x + x.tanh(),
        lambda m, x: x * m.f(x),
    ],
)
def test_other_sums_are_no_blocks(wiring):
    assert blocks_of(wiring, f=mlp(), g=mlp(), lone=nn.Linear(8, 8)) == ()


def test_only_the_innermost_branch_counts_unless_it_is_a_lone_layer():
    def nested(m, x):
        y = m.f(x)
        return x + m.h(y + m.g(y))

    assert [b.name for b in blocks_of(nested, f=mlp(), g=mlp(), h=mlp())] == ["g"]
    (outer,) = blocks_of(nested, f=mlp(), g=nn.Linear(8, 8), h=mlp())
    assert outer.modules == ("f", "g", "h")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transformers/llama_eager", {"attention": 2, "feed_forward": 2}),
        ("transformers/gpt_neox", {"attention": 2, "feed_forward": 2}),
        ("transformers/mobilebert_qa", {"attention": 2, "feed_forward": 4}),
        ("transformers/bart", {"attention": 6, "feed_forward": 4}),
        ("transformers/mixtral", {"attention": 2, "feed_forward": 2}),
        ("transformers/mamba", {"other": 2}),
        ("diffusers/flux", {"attention": 3, "feed_forward": 2}),
        ("torchvision/convnext_tiny", {"convolution": 5}),
    ],
)
def test_library_models_have_the_blocks_of_their_definition(name, expected):
    case = CASES[name]()
    analysis = prunus.analyze(case.model, prunus.Inputs(*case.args, **case.kwargs))
    assert kinds(analysis) == expected
    modules = [module for block in analysis.blocks for module in block.modules]
    assert len(set(modules)) == len(modules)
    assert sum(block.macs for block in analysis.blocks) <= analysis.macs
    assert all(block.droppable and block.name.startswith(block.layer) for block in analysis.blocks)


def test_full_size_resnet_and_swin():
    import timm
    import torchvision

    with torch.device("meta"):
        image = torch.empty(1, 3, 224, 224)
        resnet, swin = (
            torchvision.models.resnet50(),
            timm.create_model("swin_tiny_patch4_window7_224"),
        )
    blocks = prunus.analyze(resnet, image).blocks
    stages = enumerate((3, 4, 6, 3), 1)
    assert [b.name for b in blocks] == [f"layer{s}.{i}" for s, size in stages for i in range(size)]
    assert "layer2.0.downsample" not in blocks[3].modules
    assert kinds(prunus.analyze(swin, image)) == {"attention": 12, "feed_forward": 12}


def test_full_size_cogvideox_has_one_block_for_text_and_video_together():
    import diffusers

    with torch.device("meta"):
        model = diffusers.CogVideoXTransformer3DModel(num_attention_heads=30, num_layers=30)
        inputs = torch.empty(1, 13, 16, 60, 90), torch.empty(1, 226, 4096), torch.empty(1)
    analysis = prunus.analyze(model.to("meta"), inputs)
    assert kinds(analysis) == {"attention": 30, "feed_forward": 30}
    assert analysis.blocks[0].modules == (
        "transformer_blocks.0.norm1",
        "transformer_blocks.0.attn1",
    )
    assert analysis.blocks[-1].layer == "transformer_blocks.29"
