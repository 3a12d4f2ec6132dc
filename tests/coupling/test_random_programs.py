"""Random programs from the supported operators must satisfy the identities."""

import copy

import identities
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import prunus


class Step(nn.Module):
    """Maps (batch, width, 6) to (batch, another width, 6), given an earlier value too."""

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
        }.get(kind, nn.Identity)()
        self.new = width + other if kind == "cat" else self.new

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
                return x + self.layer(x.flatten(1))[..., None]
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
        return self.layer(x).tanh()


KINDS = """conv conv linear grouped transposed depthwise lstm batch_norm group_norm layer_norm prelu
add add gate glu attention flatten cat cat shuffle rotate literal_rotate softmax cumsum pool
einsum""".split()  # noqa: SIM905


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


step = st.tuples(
    st.sampled_from(KINDS), st.integers(0, 7), st.sampled_from([4, 6, 8, 12]), st.integers(1, 4)
)


@settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(step, min_size=1, max_size=8), st.sampled_from([0.25, 0.5, 0.75]))
def test_identities_hold_and_the_cut_model_runs(steps, ratio):
    torch.manual_seed(0)
    model = Program(steps).double().eval()
    first, second = (prunus.Inputs(torch.randn(n, 3, 6).double()) for n in (2, 3))
    analysis = prunus.analyze(model, first)
    assert not [f for f in analysis.frozen if "reordering" in f.reason or "no rule" in f.reason]
    identities.check_permutation(model, analysis.groups, second, tolerance=1e-8)
    assert identities.check_zeroing(model, analysis, second, tolerance=1e-8)

    pruned = copy.deepcopy(model)
    report = analysis.plan(ratio=ratio, kinds=[*identities.WIDTHS, "head_dim"]).apply(pruned)
    identities.check_abilities(model, pruned, [second])
    again = prunus.analyze(pruned, first)
    assert (again.params, again.macs) == (report.params_after, report.macs_after)
