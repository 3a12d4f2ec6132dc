"""Verbs take the objects and the raw data that users hold."""

import copy

import model_folders as folders
import pytest
import torch
from torch import nn

import prunus
from prunus import PrunusError
from prunus.libraries import registry
from prunus.libraries.given import understand

TEXTS = ["a good film", "bad", "far too long and dull"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folders.transformer_folder(folder, "BertForSequenceClassification")


def test_strings_generators_and_paths_give_the_same_model(bert, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    weights, state = [], torch.get_rng_state()
    for data in TEXTS, iter(TEXTS), str(tmp_path / "a.txt"), [tmp_path / "a.txt"], None:
        model = prunus.load(bert)
        prunus.prune(model, ratio=0.5, data=data)
        weights.append(model.bert.encoder.layer[0].output.dense.weight)
    assert [torch.equal(weights[0], each) for each in weights] == [True] * 4 + [False]
    assert torch.equal(state, torch.get_rng_state())


def test_pairs_are_read_together(bert):
    _, _, (batch,) = understand(prunus.load(bert), None, [("a film", "good")])
    assert batch.kwargs["input_ids"].tolist() == [[3, 5, 16]]


def test_a_pipeline_of_transformers_is_pruned_and_saved_with_its_tokenizer(bert, tmp_path):
    import transformers

    model = type(prunus.load(bert))(prunus.load(bert).config).eval()
    model.name_or_path = ""
    pipe = transformers.pipeline("text-classification", model, tokenizer=folders.tokenizer())
    prunus.prune(pipe, ratio=0.5, data=TEXTS, uniform=True)
    prunus.save(pipe, tmp_path)
    assert model.config.intermediate_size == 48
    assert transformers.pipeline("text-classification", tmp_path)(TEXTS) == pipe(TEXTS)


def test_images_as_files_or_objects(tmp_path):
    from PIL import Image

    files = sorted(folders.write_images(tmp_path).iterdir())
    forms = tmp_path, files, list(map(str, files)), list(map(Image.open, files))
    for data in forms:
        _, example, (batch,) = understand(folders.timm_model(), None, data)
        assert example.args[0].shape == (1, 3, 32, 32)
        assert batch.args[0].mean((2, 3)).tolist() == [[1, -1, -1], [-1, -1, 1]]


def test_other_verbs_need_no_example_either(bert):
    model = prunus.load(bert)
    teacher = copy.deepcopy(model)
    assert prunus.analyze(model, "a good film").macs < prunus.analyze(model).macs
    assert prunus.drop_blocks(model, ratio=0.3, data=TEXTS).plan.dropped
    assert prunus.distill(model, teacher=teacher, data=TEXTS, steps=2).steps == 2
    assert prunus.sparsify(model, sparsity=0.5, data=TEXTS)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Linear(2, 2), None, "Pass an example"),
        (nn.Linear(2, 2), TEXTS, "how its data is prepared"),
        ("owner/model", None, r"prunus\.load\('owner/model'\)"),
        (None, ["a film", 7], "item 1"),
        (None, ["", " "], "empty"),
        (None, "absent.txt", "no file"),
    ],
)
def test_what_cannot_be_understood(bert, model, data, message):
    with pytest.raises(PrunusError, match=message):
        prunus.prune(model or prunus.load(bert), ratio=0.5, data=data)


class Counter:
    """An object of a library that prunus does not know."""

    def __init__(self):
        self.net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))


class Counters(prunus.Library):
    name = __name__.partition(".")[0]

    def network(self, holder):
        return holder.net

    def preprocessing(self, model):
        def count(texts, length):
            return prunus.Inputs(torch.tensor([[len(x), x.count(" ")] for x in texts]).float())

        return prunus.Preprocessing(texts=count)


def test_another_library_is_registered(monkeypatch):
    monkeypatch.setitem(registry.LIBRARIES, Counters.name, None)
    prunus.register_library(Counters())
    counter = Counter()
    prunus.prune(counter, ratio=0.5, data=TEXTS)
    assert counter.net[0].out_features == 4
    with pytest.raises(PrunusError, match="subclass"):
        prunus.register_library(Counters)
