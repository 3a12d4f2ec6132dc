"""Loud channels that cannot move are turned down by the layer that reads them."""

import copy
import json
from collections import Counter

import pytest
import quantization_support as support
import torch
from quantization_support import Residuals, balanced, batches, error, loud, output, schemes, tokens

import prunus


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_inputs_stay_in_integers_at_a_fraction_of_the_error(dtype):
    dense, x = Residuals().eval().to(dtype), loud().to(dtype)
    data = [batch.to(dtype) for batch in batches(loud)]
    model, plain = copy.deepcopy(dense), copy.deepcopy(dense)
    assert "factors for loud inputs" in str(prunus.quantize(model, x, data=data))
    prunus.quantize(plain, x, data=data, activations="dynamic")
    assert {scheme.activations for scheme in schemes(model).values()} == {"dynamic"}
    assert not schemes(model)["second.weight"].is_balanced
    assert error(model, dense, x) < 0.3 * error(plain, dense, x)


def test_harmless_rounding_needs_no_factors():
    model = Residuals().eval()
    prunus.quantize(model, support.vectors(), data=batches(support.vectors))
    assert not any(scheme.is_balanced for scheme in schemes(model).values())


def test_any_operator_sees_the_whole_value():
    dense = Residuals().eval()
    model = copy.deepcopy(dense)
    prunus.quantize(model, loud(), data=batches(loud))
    ours, theirs = model.first.weight, dense.first.weight
    for view in (
        (lambda w: w * 1),
        (lambda w: w.T + 0),
        (lambda w: w[3:9]),
        (lambda w: w.half() * 1),
    ):
        torch.testing.assert_close(view(ours), view(theirs), atol=0.01, rtol=0)


def test_other_weights_load(tmp_path):
    model, other, dense, x = balanced(), balanced(), Residuals().eval(), loud()
    with pytest.warns(UserWarning, match="rounded without data"):
        model.load_state_dict(dense.state_dict())
    assert schemes(model)["matrix"].is_balanced and error(model, dense, x) < 0.04
    prunus.quantize(dense, x, activations="dynamic")
    for source in dense, other:
        model.load_state_dict(source.state_dict())
        assert torch.equal(output(model, x), output(source, x))
    prunus.save(model, tmp_path)
    assert torch.equal(output(prunus.load(tmp_path, Residuals().eval()), x), output(other, x))


def test_a_copy_into_an_alias_of_another_scheme_is_refused():
    model, x = Residuals().eval(), loud()
    prunus.quantize(model, x, activations="dynamic")
    with pytest.raises(prunus.PrunusError, match="Use load_state_dict"):
        model.state_dict()["matrix"].copy_(balanced().matrix)


def test_a_plan_holds_the_factors():
    model, x = Residuals().eval(), loud()
    replayed = copy.deepcopy(model)
    stored = json.loads(prunus.quantize(model, x, data=batches(loud)).plan.to_json())
    prunus.Plan.from_json(json.dumps(stored)).apply(replayed, x)
    assert torch.equal(replayed.matrix.act_pre_scale, model.matrix.act_pre_scale)
    assert error(replayed, model, x) < 0.04
    for exponents in None, [0] * 63, [-99] * 64:
        stored["then"][0]["weights"]["matrix"]["exponents"] = exponents
        with pytest.raises(prunus.PrunusError):
            prunus.Plan.from_json(json.dumps(stored))


@pytest.mark.parametrize("shape", [(8,), (2, 5)])
def test_onnx_multiplies_the_input_and_keeps_the_integers(shape, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x = balanced(), loud(*shape)
    path = prunus.export(model, tmp_path / "a.onnx", x).path
    nodes = onnx.load(path).graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    products = [node for node in nodes if node.op_type in ("Gemm", "MatMul")]
    assert Counter(makers[node.input[1]] for node in products) == {"DequantizeLinear": 3}
    session = runtime.InferenceSession(path)
    (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), output(model, x), atol=0.15, rtol=0)


@pytest.fixture
def llama():
    """Nothing moves here, so its loud channels are balanced."""
    model = support.llama(initializer_range=0.12)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[:3] *= 60
        layer.mlp.gate_proj.weight.data[:, :3] /= 60
        layer.mlp.up_proj.weight.data[:, :3] /= 60
    prunus.quantize(model, tokens(), data=batches(tokens), move_outliers=False)
    assert schemes(model)["model.layers.0.mlp.up_proj.weight"].is_balanced
    return model


@pytest.mark.filterwarnings("error:Only prunus.load")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_stock_transformers_applies_the_factors(llama, dtype, tmp_path):
    x = tokens()
    prunus.save(llama.to(dtype), tmp_path)
    assert error(type(llama).from_pretrained(tmp_path), llama, x) < 0.1
    assert torch.equal(output(prunus.load(tmp_path), x), output(llama, x))


def test_a_balanced_embedding_loads_only_in_prunus(tmp_path):
    model = support.llama(tie_word_embeddings=True, initializer_range=0.12)
    model.model.norm.weight.data[:3] *= 200
    model.lm_head.weight.data[:, :3] /= 200
    data = [{"inputs_embeds": support.sequences()} for _ in range(4)]
    prunus.quantize(model, data[0], data=data, move_outliers=False)
    assert schemes(model)["model.embed_tokens.weight"].is_balanced
    prunus.save(model, tmp_path)
    x = tokens()
    assert torch.equal(output(prunus.load(tmp_path), x), output(model, x))
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(tmp_path)


def test_vllm_gets_such_layers_in_floating_point(llama, tmp_path):
    pytest.importorskip("compressed_tensors")
    result = prunus.export(llama, tmp_path)
    assert any("no factors" in note for note in result.notes)
    assert error(type(llama).from_pretrained(tmp_path), llama, tokens()) < 0.1
