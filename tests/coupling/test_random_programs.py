"""Random programs from the supported operators must satisfy the identities.

``PYTHONPATH=tests python tests/coupling/test_random_programs.py FIRST LAST`` tries more seeds.
"""

import copy
import gc
import math
import random
import sys
import warnings

import identities
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunus

LIMIT = 8  # the example is shorter, and the last input longer


def table(length, width):
    return (torch.arange(length)[:, None] * torch.linspace(0, 1, width)).cos()


def deformable(width, groups):
    from torchvision.ops import DeformConv2d

    return DeformConv2d(width, width, 1, groups=groups)


class Step(nn.Module):
    """Maps (batch, width, length) to (batch, another width, length), given an earlier value too."""

    def __init__(self, kind, width, other, new, number):
        super().__init__()
        self.kind, self.new = kind, width
        self.parts = max(n for n in range(1, number + 1) if width % n == 0)
        self.offset = min(number * 2, width - 1)
        if kind in ("conv", "linear", "grouped", "transposed", "lstm"):
            self.new = new * self.parts if kind in ("grouped", "transposed") else new
        self.layer = {
            "conv": lambda: nn.Conv1d(width, self.new, 3, padding=1),
            "linear": lambda: nn.Linear(width, self.new),
            "grouped": lambda: nn.Conv1d(width, self.new, 1, groups=self.parts),
            "transposed": lambda: nn.ConvTranspose1d(width, self.new, 1, groups=self.parts),
            "depthwise": lambda: nn.Conv1d(width, width, 3, padding=1, groups=width),
            "lstm": lambda: nn.LSTM(width, self.new // 2, bidirectional=True, batch_first=True),
            "batch_norm": lambda: nn.BatchNorm1d(width),
            "group_norm": lambda: nn.GroupNorm(self.parts, width),
            "layer_norm": lambda: nn.LayerNorm(width),
            "prelu": lambda: nn.PReLU(width),
            "add": lambda: nn.Conv1d(other, width, 1),
            "gate": lambda: nn.Linear(other, width),
            "glu": lambda: nn.Conv1d(width, 2 * width, 1),
            "attention": lambda: nn.Linear(width, 3 * width),
            "flatten": lambda: nn.Linear(6 * width, width),
            "sum": lambda: nn.ModuleList([nn.Conv1d(n, new, 1) for n in (width, other)]),
            "deform": lambda: deformable(width, self.parts),
            "long_layer": lambda: nn.Linear(width, width),
        }.get(kind, nn.Identity)()
        self.new = {"cat": width + other, "sum": new}.get(kind, self.new)
        # Sizes under a name that says what they are, and under one that does not.
        self.size_name = ("hidden_dim", "k")[number % 2]
        if kind in ("readers", "long_reader", "long_scale"):
            setattr(self, self.size_name, width)
        if kind == "regrow":
            self.register_buffer("table", table(LIMIT, width))
        if kind == "fake_quantize":
            self.register_buffer("scale", torch.rand(width) / 20 + 0.01)
            self.register_buffer("zero", torch.randint(-3, 3, (width,), dtype=torch.int32))

    def forward(self, x, other):
        b, c, t = x.shape
        match self.kind:
            case "linear" | "layer_norm":
                return self.layer(x.transpose(1, 2)).permute(0, 2, 1)
            case "lstm":
                return self.layer(x.mT)[0].mT
            case "add":
                return x + self.layer(other)
            case "gate":
                return x * self.layer(other.mean(2)).sigmoid().view(b, -1, 1).expand_as(x)
            case "glu":
                value, gate = self.layer(x).chunk(2, dim=1)
                return value * F.gelu(gate)
            case "attention":
                qkv = self.layer(x.mT).reshape(b, t, 3, self.parts, -1).permute(2, 0, 3, 1, 4)
                return F.scaled_dot_product_attention(*qkv).transpose(2, 3).flatten(1, 2)
            case "flatten":
                return x + self.layer(x[..., :6].flatten(1))[..., None]
            case "cat":
                return torch.cat([other, x], 1)
            case "shuffle":
                return x.reshape(b, self.parts, c // self.parts, t).transpose(1, 2).reshape(b, c, t)
            case "rotate":
                return torch.cat([x[:, self.offset :], -x[:, : self.offset]], 1)
            case "literal_rotate":
                return torch.cat([x[:, -1:], x[:, :-1]], 1)
            case "softmax":
                return x.softmax(1)
            case "cumsum":
                return x.cumsum(1)
            case "pool":
                return F.max_pool1d(x, 3, 1, 1)
            case "einsum":
                return torch.einsum("bct,bdt,bds->bcs", x, other, other).tanh()
            case "sum":
                return (self.layer[0](x) + self.layer[1](other)).tanh()
            case "deform":
                offset = other[:, None].amax(2, keepdim=True).expand(b, 2, 1, t)
                return self.layer(x[:, :, None], offset.contiguous())[:, :, 0].tanh()
            case "sparse":
                edges = torch.eye(t, dtype=x.dtype).roll(1, 0).to_sparse()
                return torch.sparse.mm(edges, x.permute(2, 0, 1).flatten(1)).T.view(b, -1, t)
            case "windows":
                wide = F.pad(x, (1, 1)).contiguous()
                return wide.as_strided((b, c, t, 3), (*wide.stride(), 1)).amax(3)
            case "unpool":
                ramp = torch.arange(t) / 1000  # or rounding would decide between equal values
                small, where = F.max_pool1d(x + ramp, 2, return_indices=True)
                return F.max_unpool1d(small, where, 2, output_size=x.size())
            case "fake_quantize":
                scale = self.scale.float()
                return torch.fake_quantize_per_channel_affine(x, scale, self.zero, 1, -128, 127)
            case "readers":
                size = getattr(self, self.size_name)
                return x.reshape(b, size, t) * size**-0.5 + x.new_ones(size)[:, None]
            case "long_reader":
                return x.reshape(-1, getattr(self, self.size_name), t).neg() if t > LIMIT else x
            case "long_scale":
                return x / getattr(self, self.size_name) if t > LIMIT else x
            case "long_layer":
                return self.layer(x.mT).mT if t > LIMIT else x
            case "long_order":
                return x.flip(1) if t > LIMIT else x
            case "regrow":
                if t > len(self.table):
                    self.table = table(t, self.table.shape[1]).to(x)
                return x * self.table[:t].T
        return self.layer(x).tanh()


KINDS = """conv conv linear grouped transposed depthwise lstm batch_norm group_norm layer_norm prelu
add add gate glu attention flatten cat cat shuffle rotate literal_rotate softmax cumsum pool
einsum sum deform sparse windows unpool fake_quantize readers long_reader long_scale long_layer
long_order regrow""".split()  # noqa: SIM905


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 10, 1), nn.Tanh(), nn.Conv1d(10, 12, 1))
        self.steps, self.sources, widths = nn.ModuleList(), [], [12]
        for kind, source, new, number in steps:
            self.sources.append(source % len(widths))
            self.steps.append(Step(kind, widths[-1], widths[self.sources[-1]], new, number))
            widths.append(self.steps[-1].new)
        self.head = nn.Conv1d(widths[-1], 5, 1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=1.2 * parameter[0].numel() ** -0.5)

    def forward(self, x):
        values = [self.stem(x)]
        for step, source in zip(self.steps, self.sources, strict=True):
            values.append(step(values[-1], values[source]))
        return self.head(values[-1])


def draw(seed):
    choose = random.Random(seed).choice
    steps = [
        (choose(KINDS), choose(range(8)), choose([4, 6, 8, 12]), choose(range(1, 5)))
        for _ in range(choose(range(1, 9)))
    ]
    return steps, choose([0.25, 0.5, 0.75])


def cut_program(seed):
    """Raises if a cut gives a wrong model, on a short input or on a long one."""
    steps, ratio = draw(seed)
    torch.manual_seed(seed)
    model = Program(steps).double().eval()
    first, short, long = (
        prunus.Inputs(torch.randn(batch, 3, length).double())
        for batch, length in ((2, 6), (3, 7), (2, 11))
    )
    analysis = prunus.analyze(model, first)
    assert not [f for f in analysis.frozen if "reordering" in f.reason or "no rule" in f.reason]

    def both(model):
        return short(model), long(model)

    # A long input may regrow a table, so the analysed model itself runs last.
    moved = identities.permuted(model, analysis.groups)
    assert identities.check_zeroing(model, analysis, both, tolerance=1e-8)
    pruned = copy.deepcopy(model)
    report = analysis.plan(ratio=ratio, kinds=[*identities.WIDTHS, "head_dim"]).apply(pruned)
    with torch.no_grad():
        want = both(model)
        assert identities.gap(both(moved), want) <= 1e-8
        assert identities.gap(both(pruned), want) < math.inf
    return model, pruned, report, first


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(100), 9612])
def test_identities_hold_and_the_cut_model_runs(seed):
    model, pruned, report, example = cut_program(seed)
    again = prunus.analyze(pruned, example)
    assert (again.params, again.macs) == (report.params_after, report.macs_after)
    identities.check_abilities(model, pruned, [example])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()  # or each collection walks all of torch
    seeds, failed = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            cut_program(seed)
        except Exception as error:
            failed += 1
            print(seed, draw(seed), repr(error)[:300], flush=True)
    print(f"{failed} of {len(seeds)} programs failed")
    sys.exit(bool(failed))
