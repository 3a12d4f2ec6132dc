"""``prunus.quantize`` on many kinds of model, and on bad input."""

import copy
import json

import pytest
import quantization_support as support
import torch
import torch.nn.functional as F
from quantization_support import batches, error, mlp, output, reasons, schemes, tokens, vectors
from torch import nn

import prunus
from prunus.base.quantized import Scheme
from prunus.base.rounding import round_matrix
from prunus.base.state import count_bytes
from prunus.quantization.gptq import gptq


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (torch.randn(64, 64).div(8) for _ in range(3))
        for name in ("first", "second", "third"):
            self.register_parameter(name, nn.Parameter(vars(self).pop(name)))

    def forward(self, x):
        x = F.linear(x, self.first).relu() @ self.second
        return torch.einsum("bi,io->bo", x.tanh(), self.third)


MODELS = {
    "llama": (support.llama, tokens),
    "gpt2": (support.gpt2, tokens),
    "mixtral": (support.mixtral, tokens),
    "encoder": (support.encoder, support.sequences),
    "convnet": (support.convnet, support.images),
    "functional": (Functional, vectors),
}


@pytest.mark.parametrize(("bits", "most_error", "most_bytes"), [(8, 0.04, 0.33), (4, 0.2, 0.24)])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gets_small_and_stays_close(name, bits, most_error, most_bytes):
    build, make = MODELS[name]
    dense = build()
    model = copy.deepcopy(dense)
    report = prunus.quantize(model, make(), bits=bits, data=batches(make)).to_dict()
    assert type(model) is type(dense)
    assert 0 < error(model, dense, make()) < most_error
    assert (report["bytes_before"], report["bytes_after"]) == (
        count_bytes(dense),
        count_bytes(model),
    )
    assert report["bytes_after"] < most_bytes * report["bytes_before"]
    assert not any("stayed in place" in note for note in report["notes"])


def test_each_layer_gets_the_scheme_that_suits_it():
    model = Functional()
    prunus.quantize(model, vectors(), data=batches(vectors))
    assert schemes(model) == {
        "first": Scheme(8, (1,), None, "dynamic"),
        "second": Scheme(8, (0,), None, "dynamic"),
        "third": Scheme(8, (0,), None, "float"),
    }
    model = support.convnet()
    prunus.quantize(model, support.images(), data=batches(support.images))
    assert schemes(model)["0.weight"] == Scheme(8, (1, 2, 3), None, "static")
    assert schemes(model)["6.weight"] == Scheme(8, (1, 2, 3), None, "float")
    assert schemes(model)["8.weight"] == Scheme(8, (0,), None, "float")


def test_without_data_only_weights_are_rounded_and_the_report_says_so():
    model = mlp()
    report = prunus.quantize(model, vectors())
    assert set(schemes(model).values()) == {Scheme(8, (1,))}
    assert "No data was given" in str(report)


def test_tied_weights_stay_tied_and_the_model_generates():
    model = support.llama(tie_word_embeddings=True)
    prunus.quantize(model, tokens(), data=batches(tokens))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert schemes(model)["model.embed_tokens.weight"].activations == "float"
    assert model.generate(tokens()[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


@pytest.mark.parametrize("scheme", [Scheme(4, (1,), 32), Scheme(4, (1,), 24), Scheme(8, (1,))])
def test_gptq_beats_the_nearest_integers_on_unseen_rows(scheme):
    weight, seen, unseen = torch.randn(40, 64), torch.cat(batches(vectors, 16)), vectors()

    def loss(integers, scales):
        rounded = (scheme.grouped(integers) * scales[..., None]).flatten(1)[:, :64]
        return (unseen @ (rounded - weight).T).square().sum()

    corrected = gptq(weight, seen.T @ seen / len(seen), scheme)
    assert loss(*corrected) < 0.3 * loss(*round_matrix(weight, scheme))


@pytest.mark.parametrize(
    ("build", "make"), [(mlp, vectors), (support.encoder, lambda: vectors().view(4, 8, 64))]
)
def test_data_halves_the_error(build, make):
    dense, x = build(), make()
    plain, corrected = copy.deepcopy(dense), copy.deepcopy(dense)
    prunus.quantize(plain, x, bits=4)
    prunus.quantize(corrected, x, bits=4, data=batches(make, 16))
    assert error(corrected, dense, x) < 0.6 * error(plain, dense, x)


def test_masked_weights_stay_zero():
    model = mlp()
    prunus.sparsify(model, pattern="2:4")
    zeros = model[2].weight == 0
    prunus.quantize(model, vectors(), bits=4, data=batches(vectors))
    assert zeros.any()
    assert not model[2].weight.dequantize()[zeros].any()


class Branches(nn.Module):
    """A sum of like layers. Values too huge to balance drown the input or the weight of one."""

    def __init__(self, in_weight):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
        self.register_buffer("gain", torch.ones(64))
        self.gain[0], self.layers[1].weight.data[:, 0] = (0, 10) if in_weight else (1e5, 0)

    def forward(self, x):
        return sum(layer(x * self.gain if at == 1 else x) for at, layer in enumerate(self.layers))


@pytest.mark.parametrize(("bits", "kept"), [(8, Scheme(8, (1,))), (4, Scheme(8, (1,)))])
def test_only_the_sensitive_layer_keeps_more_precision(bits, kept):
    model = Branches(in_weight=bits == 4)
    report = prunus.quantize(model, vectors(), bits=bits, data=batches(vectors))
    assert list(reasons(report)) == ["layers.1.weight"]
    assert "of the damage" in reasons(report)["layers.1.weight"]
    assert schemes(model)["layers.1.weight"] == kept


def test_a_model_with_no_gradient_is_still_quantised():
    model = mlp()
    model.register_forward_hook(lambda module, args, out: out.detach())
    report = prunus.quantize(model, vectors(), data=batches(vectors))
    assert len(schemes(model)) == 3
    assert any("No layer could be measured" in note for note in report.notes)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(100, 64, max_norm=1), nn.GRU(64, 64)
        self.used, self.ignored, self.idle = (nn.Linear(64, 64) for _ in range(3))
        self.thin = nn.Linear(1, 64)

    def forward(self, ids):
        x = self.used(self.ignored(self.rnn(self.table(ids))[0]).relu())
        return x + self.thin(x[..., :1])


def test_what_stays_in_floating_point_is_listed_with_its_reason():
    model = Awkward()
    before = copy.deepcopy(model.ignored.state_dict())
    report = prunus.quantize(model, tokens(), data=batches(tokens), ignore="ignored")
    assert list(schemes(model)) == ["used.weight"]
    torch.testing.assert_close(model.ignored.state_dict(), before, rtol=0, atol=0)
    words = {"table": "writes", "ignored": "not selected", "idle": "reaches", "thin": "too short"}
    for name, word in words.items():
        assert word in reasons(report)[f"{name}.weight"]
    assert "no plain weight" in reasons(report)["rnn.weight_hh_l0"]


def test_adapters_stay_in_floating_point_and_more_can_be_added():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    dense, x = peft.get_peft_model(mlp(), config).eval(), vectors()
    dense.add_adapter("other", config)
    model = copy.deepcopy(dense)
    prunus.quantize(model, x, data=batches(vectors))
    assert len(schemes(model)) == 3
    for each in (dense, model):
        each.set_adapter("other")
    assert error(model, dense, x) < 0.04


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("bits", [8, 4])
def test_other_dtypes_and_widths_that_groups_do_not_divide(dtype, bits):
    dense = mlp(64, 75, 41, 7).to(dtype)
    model, data = copy.deepcopy(dense), [x.to(dtype) for x in batches(vectors)]
    prunus.quantize(model, data[0], bits=bits, data=data)
    assert output(model, data[0]).dtype == dtype
    assert error(model, dense, data[0]) < 0.1


def test_a_plan_of_pruning_and_quantising_replays():
    dense, x, data = support.convnet(), support.images(), batches(support.images)
    dense[1].weight.data[::3] *= 30
    model, replayed = copy.deepcopy(dense), copy.deepcopy(dense)
    pruned = prunus.prune(model, x, ratio=0.5)
    report = pruned.then(prunus.quantize(model, x, data=data))
    assert report.plan.cuts[-1].exponents
    again = prunus.Plan.from_json(report.plan.to_json()).apply(replayed, x)
    assert schemes(replayed) == schemes(model)
    assert again.to_dict()["quantized"] == report.to_dict()["quantized"]
    assert error(replayed, model, x) < 0.04


@pytest.mark.parametrize(
    "damage",
    [
        lambda cut: cut["weights"]["0.weight"]["scheme"].update(bits=3),
        lambda cut: cut["weights"]["0.weight"]["scheme"].update(inputs=[5]),
        lambda cut: cut["weights"]["0.weight"].update(shape=[3, 3]),
        lambda cut: cut["exponents"].update({"0.bias": [99]}),
        lambda cut: cut["exponents"].update({"0.bias": [1, 2]}),
        lambda cut: cut["exponents"].update({"absent": [1]}),
    ],
)
def test_a_damaged_plan_is_refused(damage):
    stored, model = json.loads(prunus.quantize(mlp(), vectors()).plan.to_json()), mlp()
    damage(stored["then"][0])
    with pytest.raises(prunus.PrunusError):
        prunus.Plan.from_json(json.dumps(stored)).apply(model)
    assert not schemes(model)


def assert_refused(model, match, **options):
    parameters, before = list(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(prunus.PrunusError, match=match):
        prunus.quantize(model, vectors(), **options)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"bits": 3}, "8 or 4"),
        ({"bits": 8.0}, "8 or 4"),
        ({"group_size": 32}, "Leave out group_size"),
        ({"bits": 4, "group_size": 7}, "even number"),
        ({"bits": 4, "activations": "dynamic"}, "floating point"),
        ({"activations": "static"}, "unknown"),
        ({"only": "1"}, "No linear layer"),
        ({"ignore": "9"}, "matches no"),
        ({"data": []}, "empty"),
        ({"data": [torch.zeros(8, 64)] * 4}, "blank"),
        ({"data": [torch.full((8, 64), torch.nan)] * 4}, "NaN"),
        ({"data": [torch.full((8, 64), torch.nan)] * 4, "move_outliers": False}, "NaN"),
        ({"data": [torch.randn(8, 63)]}, "rejects batch"),
    ],
)
def test_bad_options_and_data(options, match):
    assert_refused(mlp(), match, **options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite(value):
    model = mlp()
    model[2].weight.data[0, 0] = value
    assert_refused(model, "2.weight holds NaN or infinite")


def test_a_failure_at_the_very_end_takes_everything_back():
    def fail(module, args):
        if schemes(module):
            raise RuntimeError("no")

    model = mlp()
    model[0].weight.data[::4] *= 50
    model.register_forward_pre_hook(fail)
    assert_refused(model, "fails", data=batches(vectors))


def test_a_model_on_the_meta_device():
    with pytest.raises(prunus.PrunusError, match="meta device"):
        prunus.quantize(mlp().to("meta"), vectors().to("meta"))


@pytest.mark.parametrize(
    "verb",
    [
        prunus.quantize,
        lambda model, x: prunus.prune(model, x, ratio=0.5),
        lambda model, x: prunus.drop_blocks(model, x, ratio=0.5),
        lambda model, x: prunus.sparsify(model, sparsity=0.5),
        prunus.shrink,
        lambda model, x: prunus.distill(model, x, teacher=mlp(), data=[x], steps=1),
    ],
)
def test_quantising_comes_last(verb):
    model, x = mlp(), vectors()
    prunus.quantize(model, x)
    before = output(model, x)
    with pytest.raises(prunus.PrunusError, match="Quantising comes last"):
        verb(model, x)
    assert torch.equal(output(model, x), before)


@pytest.mark.filterwarnings("ignore:prunus runs this")
def test_a_compiled_model_gives_the_quantised_result():
    model, x = mlp(), vectors()
    prunus.quantize(model, x, data=batches(vectors))
    assert error(prunus.compile(model, codegen=False), model, x) < 0.01


def test_flat_images_are_refused_whatever_their_colours():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1))
    images = torch.tensor([-2.1, -2.0, -1.8])[:, None, None].expand(4, 3, 8, 8)
    with pytest.raises(prunus.PrunusError, match="blank"):
        prunus.quantize(model, torch.randn(1, 3, 8, 8), data=[images, images + 1])
