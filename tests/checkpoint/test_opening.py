"""A model by its name, in the dtype that was asked for."""

import model_folders as folders
import pytest
import torch

import prunus
from prunus.base.state import named_tensors
from prunus.checkpoint.opening import open_model
from prunus.cli import main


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


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Put things into a cache of the Hub's, which is all that is read."""
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--model"

    def publish(revision, digit, *things):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(digit * 40)
        for thing in things:
            thing.save_pretrained(repository / "snapshots" / (digit * 40))
        return repository / "snapshots" / (digit * 40)

    return publish


def test_a_revision_brings_its_own_weights_and_tokenizer(publish, tmp_path):
    import transformers

    newer = folders.tokenizer()
    newer.add_tokens(["new"])
    publish("v1", "1", folders.transformer("GPT2LMHeadModel", n_layer=1), folders.tokenizer())
    # With one revision in the cache, a model from transformers' own loading must be of that one.
    stock = transformers.AutoModelForCausalLM.from_pretrained("owner/model", revision="v1")
    prunus.save(stock, tmp_path / "only")
    publish("main", "2", folders.transformer("GPT2LMHeadModel"), newer)
    model = prunus.load("owner/model@v1")
    assert model.config.n_layer == 1
    prunus.save(model, tmp_path / "named")
    for name in "only", "named":
        assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / name)) == folders.VOCAB
    with pytest.warns(UserWarning, match="different tokenizers"):
        prunus.save(stock, tmp_path / "unknown")


def test_the_command_line_takes_a_revision_and_its_tokenizer(publish, tmp_path, capsys):
    newer = folders.tokenizer()
    newer.add_tokens(["new"])
    publish("v1", "1", folders.transformer("GPT2LMHeadModel", n_layer=1), folders.tokenizer())
    publish("main", "2", folders.transformer("GPT2LMHeadModel"), newer)
    (tmp_path / "a.txt").write_text("a good film\n" * 40)
    options = f"--ratio 0.5 --data {tmp_path / 'a.txt'} --out {tmp_path / 'small'}".split()
    with pytest.raises(SystemExit, match="1"):
        main(["prune", "owner/model@v2", *options])
    assert "owner/model@v2" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main(["prune", "owner/model@v1", *options])
    small = open_model(str(tmp_path / "small"))
    assert small.model.config.n_layer == 1 and len(small.preprocessing.tokenizer) == folders.VOCAB


def test_a_tokenizer_is_missed_only_where_there_may_have_been_one(tmp_path, recwarn):
    model = folders.transformer("GPT2LMHeadModel")
    prunus.save(model, tmp_path / "built")
    assert not [each for each in recwarn if "tokenizer" in str(each.message)]
    model = type(model).from_pretrained(tmp_path / "built")
    (tmp_path / "built").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="tokenizer .* no longer there"):
        prunus.save(model, tmp_path / "again")


def test_a_pruned_model_loads_from_the_hub(publish):
    model = folders.transformer("GPT2LMHeadModel")
    example = folders.example_of(model)
    prunus.prune(model, example, ratio=0.5)
    prunus.save(model, publish("main", "3"))
    for loaded in prunus.load("owner/model"), open_model("owner/model").model:
        assert torch.equal(loaded(**example).logits, model(**example).logits)


def test_a_full_disk_is_not_taken_for_a_missing_file(monkeypatch):
    import huggingface_hub

    def download(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(prunus.PrunusError, match="No space"):
        prunus.load("owner/model")
    for name in "mistyped", "./owner/model", "/owner/model":
        with pytest.raises(prunus.PrunusError, match="not a folder"):
            prunus.load(name)


def test_a_variant_of_the_weights_under_a_class_name_of_old(tmp_path):
    model = folders.transformer("LlamaForCausalLM").half()
    model.save_pretrained(tmp_path, variant="fp16")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "LLaMAForCausalLM"))
    torch.testing.assert_close(prunus.load(tmp_path).state_dict(), model.state_dict())
