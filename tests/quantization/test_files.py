"""Quantised models in checkpoints and on the command line."""

import json

import pytest
import quantization_support as support
import torch
from quantization_support import batches, error, output, schemes, tokens

import prunus
from prunus.base.state import count_bytes
from prunus.cli import main


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_pruned_and_quantised_model_comes_back_exactly(bits, tmp_path):
    model, x = support.convnet(), support.images()
    prunus.prune(model, x, ratio=0.25)
    prunus.quantize(model, x, bits=bits, data=batches(support.images))
    prunus.save(model, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"prunus.json", "prunus.safetensors"}
    assert stored_bytes(tmp_path) < count_bytes(model) + 3000
    loaded = prunus.load(tmp_path, support.convnet())
    assert schemes(loaded) == schemes(model)
    assert torch.equal(output(loaded, x), output(model, x))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("error:Only prunus.load")
def test_stock_transformers_loads_eight_bits(tied, tmp_path):
    from torchao.quantization import Int8Tensor
    from transformers import AutoModelForCausalLM

    model, x = support.llama(tie_word_embeddings=tied), tokens()
    prunus.prune(model, x, ratio=0.5, kinds=["hidden"], uniform=True)
    prunus.quantize(model, x, data=batches(tokens))
    prunus.save(model, tmp_path)
    assert stored_bytes(tmp_path) < count_bytes(model) + 20000
    stock, loaded = AutoModelForCausalLM.from_pretrained(tmp_path), prunus.load(tmp_path)
    assert type(stock.model.layers[0].mlp.up_proj.weight) is Int8Tensor
    assert error(stock, model, x) < 2e-2  # without VNNI, the two round some inputs differently
    assert torch.equal(output(loaded, x), output(model, x))
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(("build", "bits"), [(support.llama, 4), (support.gpt2, 8)])
def test_what_transformers_cannot_express_loads_only_in_prunus(build, bits, tmp_path):
    model, x = build(), tokens()
    prunus.quantize(model, x, bits=bits)
    prunus.save(model, tmp_path)
    assert torch.equal(output(prunus.load(tmp_path), x), output(model, x))
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(prunus.PrunusError, match="cannot store these quantised"):
        model.save_pretrained(tmp_path / "other")


@pytest.mark.parametrize(
    "change", [{"bits": 5}, {"group_size": 16}, {"shape": [96, 32]}, {"dtype": "torch.int8"}]
)
def test_a_damaged_description_is_refused(change, tmp_path):
    model, fresh = support.mlp(), support.mlp()
    prunus.quantize(model, support.vectors(), bits=4)
    prunus.save(model, tmp_path)
    manifest = json.loads((tmp_path / "prunus.json").read_text())
    manifest["quantized"]["0.weight"] |= change
    (tmp_path / "prunus.json").write_text(json.dumps(manifest))
    with pytest.raises(prunus.PrunusError, match="damaged"):
        prunus.load(tmp_path, fresh)
    assert not schemes(fresh)


def test_the_commands(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        return json.loads(printed.out) if stop.value.code == 0 else printed.err

    monkeypatch.chdir(tmp_path)
    support.llama().save_pretrained("dense")
    quick = "--samples 4 --length 8 --json"
    small = run(f"quantize dense --out small {quick}")
    assert small["plain"]
    assert {weight["activations"] for weight in small["quantized"]} == {"dynamic", "float"}
    both = run(f"prune dense --ratio 0.5 --bits 4 --out both {quick}")
    assert both["bytes_before"] == small["bytes_before"]
    assert both["bytes_after"] == count_bytes(prunus.load("both"))
    assert both["params_after"] < both["params_before"]
    sides = run("compare dense small --seconds 0 --json")
    assert sides["pruned"]["weight_bytes"] < 0.3 * sides["dense"]["weight_bytes"]
    with pytest.raises(SystemExit):
        main(["compare", "dense", "small", "--seconds", "0"])
    assert "eager mode" in capsys.readouterr().err
    assert "comes last" in run(f"prune small --ratio 0.5 --out again {quick}")
    assert "8 or 4" in run("prune dense --ratio 0.5 --bits 2 --out again")
