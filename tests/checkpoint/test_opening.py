"""A model by its name, in the dtype that was asked for."""

import model_folders as folders
import pytest
import torch

import prunus
from prunus.base.state import named_tensors
from prunus.checkpoint.opening import open_model


@pytest.mark.parametrize("source", ["stored", "random", "saved"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_dtypes_are_those_of_from_pretrained(tmp_path, name, source):
    model = folders.transformer(name)
    if source == "saved":
        prunus.save(model, tmp_path)
    else:
        model.save_pretrained(tmp_path)
    weights = "random" if source == "random" else "stored"
    ours = open_model(str(tmp_path), dtype="fp16", weights=weights).model
    stock = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    got, want = ({k: x.dtype for k, x in named_tensors(m).items()} for m in (ours, stock))
    assert got == want and set(want.values()) == {torch.float16, torch.float32}
