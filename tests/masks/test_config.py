"""NNI's config_list, in both of its spellings."""

import json

import pytest
import torch
import yaml
from corpus import CASES
from torch import nn

import prunus

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.ones(1, 3, 4, 4)
HALF = {"sparse_ratio": 0.5}
CONVS = {"op_types": ["Conv2d"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.norm = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.norm(self.stem(x))
        return self.head((x + self.block(x)).mean((2, 3)))


def shares(config, model=None, **options):
    masks = prunus.sparsify(model or Net(), config=config, **options)
    return {name: 1 - float(m["weight"].mean()) for name, m in masks.items()}


@pytest.mark.parametrize(
    ("config", "want"),
    [
        ([CONVS | HALF], {"stem": 0.5, "block.0": 0.5, "block.2": 0.5}),
        ([{"op_types": ["Linear", "Conv3d"], "sparsity": 0.25}], {"head": 0.25}),
        ([{"op_partial_names": ["k.2"], "sparsity_per_layer": 0.5}], {"block.2": 0.5}),
        (
            [{"op_names_re": ["block|norm"], "exclude_op_names": ["block.0"], **HALF}],
            {"block.2": 0.5},
        ),
        ([{"op_names_re": [".*"], "exclude_op_types": ["Conv2d"], **HALF}], {"head": 0.5}),
        ([CONVS | HALF | {"op_names": ["stem", "head"]}], {"stem": 0.5}),
        ([CONVS | HALF | {"exclude_op_names_re": ["bl"]}], {"stem": 0.5}),
        ([{"op_types": ["BatchNorm2d"], **HALF}], {"norm": 0.5}),
        (
            [
                {"op_types": ["default"], "sparsity": 0.5},
                {"op_partial_names": ["block"], "exclude": True},
                {"op_names": ["head"], "sparsity": 0.75},
            ],
            {"stem": 0.5, "head": 0.75},
        ),
        ([{"op_names": ["head"], "target_settings": {"weight": HALF}}], {"head": 0.5}),
        ([{"op_partial_names": ["block"], "exclude": True}, CONVS | HALF], {"stem": 0.5}),
        ([{"op_types": ["Linear"], "op_names": [], "op_names_re": [], **HALF}], {"head": 0.5}),
        ([{"op_types": [], "op_names": ["head"], "target_names": [], **HALF}], {"head": 0.5}),
        (
            [{"op_names": ["head"], "sparsity": 0.5}, {"op_names": ["head"], "sparsity": 0.25}],
            {"head": 0.25},
        ),
    ],
)
def test_selection(config, want):
    assert shares(config) == want


HEAD = {"op_types": ["Linear"], **HALF}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([HEAD | {"exclude_op_names_re": [".*tail"]}], "matches no module"),
        ([HEAD | {"exclude_op_names": ["haed"]}], "Did you mean 'head'"),
        ([HEAD | {"exclude_op_types": ["Conv1D"]}], "'Conv1D'"),
        ([HEAD | {"op_names": ["head", "tail"]}], "'tail'"),
        ([{"op_names": ["tail"], "exclude": True}, HEAD], "Entry 1.*'tail'"),
        ([HEAD, {"op_types": ["LSTM"], **HALF}], "Entry 2.*selects no weight"),
        ([HEAD, {"op_names": [], **HALF}], "Entry 2.*selects no weight"),
        ([HEAD, {"op_names": ["head"], "sparse_ratio": 0.25}], "Entry 2.*ignored where entry 1"),
        (
            [{"op_names_re": [".*"], **HALF}, CONVS | {"op_names": ["stem"], "exclude": True}],
            "all of these types",
        ),
    ],
)
def test_what_nni_3_passes_over_is_a_warning(config, message):
    with pytest.warns(UserWarning, match=message):
        assert shares(config) == {"head": 0.5}


def test_a_shared_module_answers_to_each_of_its_names():
    model = Net()
    model.again = model.stem
    assert set(shares([CONVS | HALF | {"exclude_op_names": ["again"]}], model)) == {
        "block.0",
        "block.2",
    }


@pytest.mark.parametrize(
    ("amount", "want"),
    [
        ({"total_sparsity": 0.375}, [0.75, 0]),
        ({"total_sparsity": 0.375, "max_sparsity_per_layer": 0.5}, [0.5, 0.25]),
        ({"total_sparsity": 0.375, "max_sparsity_per_layer": {"block.0": 0.5}}, [0.5, 0.25]),
        ({"sparse_ratio": 0.375, "global_group_id": 0, "min_sparse_ratio": 0.125}, [0.625, 0.125]),
        ({"sparse_threshold": 16.5}, [0.25, 0]),
        ({"sparse_threshold": "1e3", "max_sparse_ratio": 0.5}, [0.5, 0.5]),
    ],
)
def test_pools_bounds_and_thresholds(amount, want):
    model = Net()
    model.block[0].weight.data = torch.arange(1.0, 65).view(8, 8, 1, 1)
    model.block[2].weight.data = torch.arange(101.0, 165).view(8, 8, 1, 1)
    assert list(shares([{"op_partial_names": ["block"], **amount}], model).values()) == want


def test_blocks_runs_links_and_alignment():
    config = [
        {"op_names": ["head"], "granularity": [2, 4], **HALF},
        {
            "op_partial_names": ["block"],
            "dependency_group_id": "a",
            "internal_metric_block": 4,
            **HALF,
        },
        {"op_names": ["stem"], "granularity": [1, 3, 1, 1], **HALF},
        {
            "op_names": ["norm"],
            "align": {"module_name": "stem", "target_name": "weight", "dims": [0]},
        },
    ]
    masks = prunus.sparsify(Net(), config=config)
    assert sorted(masks["head"]["weight"].view(2, 2, 2, 4).sum((1, 3)).flatten()) == [0, 0, 8, 8]
    assert torch.equal(masks["block.0"]["weight"], masks["block.2"]["weight"])
    assert (masks["block.0"]["weight"].view(-1, 4).sum(1) == 2).all()
    rows = masks["stem"]["weight"][:, 0, 0, 0]
    assert rows.sum() == 4
    for mask in masks["stem"]["bias"], masks["norm"]["weight"], masks["norm"]["bias"]:
        assert torch.equal(mask, rows)


@pytest.mark.parametrize(
    ("entry", "widths"),
    [
        (CONVS | {"granularity": "out_channel"}, (4, 4)),
        (CONVS | {"granularity": [1, -1, -1, -1]}, (4, 4)),
        ({"op_names": ["block.2"], "granularity": "in_channel"}, (8, 4)),
        ({"op_types": ["BatchNorm2d"], "granularity": "out_channel"}, (4, 8)),
    ],
)
def test_channels_follow_the_coupled_groups(entry, widths):
    model = Net()
    prunus.sparsify(model, X, config=[entry | HALF])
    prunus.shrink(model, X)
    assert (model.head.in_features, model.block[0].out_channels) == widths


def test_channels_that_cannot_be_masked_are_told():
    with pytest.warns(UserWarning, match="block.2.weight, since .* coupled with those of stem"):
        shares([{"op_partial_names": ["block"], **HALF}], example=X, pattern="channel")
    for name, message in ("stem", "coupled with those of block.2"), ("head", "model's output"):
        with pytest.raises(prunus.PrunusError, match=message):
            shares([{"op_names": [name], **HALF}], example=X, pattern="channel")


def test_convnext_from_a_config_to_a_quarter_of_its_size():
    case = CASES["torchvision/convnext_tiny"]()
    config = [{"op_types": ["Conv2d", "Linear"], "op_names_re": ["features.*"], **HALF}]
    prunus.sparsify(case.model, case.args, config=config, pattern="channel")
    report = prunus.shrink(case.model, case.args, exact=False)
    assert report.params_after < 0.3 * report.params_before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "dump"), [("c.JSON", json.dumps), ("c.yml", yaml.safe_dump)])
def test_files_and_text(tmp_path, name, dump, encoding):
    text = dump([{"op_names": ["head"], **HALF}])
    (tmp_path / name).write_text(text + "\n\n", encoding, newline="\r\n")
    assert shares(tmp_path / name) == shares(text) == {"head": 0.5}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([CONVS | {"sparse_raito": 0.5}], "Entry 1.*'sparse_raito'. Did you mean 'sparse_ratio'"),
        ([CONVS | HALF, {"op_names": ["haed"], **HALF}], "Entry 2.*Did you mean 'head'"),
        ([{"op_types": ["Conv2"], **HALF}], "Did you mean 'Conv2d'"),
        ([{"op_names": ["block"], **HALF}], "'block' has none"),
        ([{"op_names_re": ["("], **HALF}], "no regular expression"),
        ([{"op_types": ["LSTM"], **HALF}], "selects no weight"),
        ([HALF], "needs op_types"),
        ([CONVS], "exactly one of"),
        ([CONVS | HALF | {"sparse_threshold": 1}], "exactly one of"),
        ([CONVS | {"sparsity": 50}], "share from 0 to 1"),
        ([CONVS | {"quant_dtype": "int8"}], "quantisation"),
        ([CONVS | HALF | {"target_names": ["_output_"]}], "activation"),
        ([CONVS | HALF | {"target_names": ["wieght"]}], "'wieght'"),
        ([CONVS | HALF | {"apply_method": "add"}], "only be 'mul'"),
        ([CONVS | HALF | {"granularity": "per_channel"}], "not 'per_channel'"),
        ([CONVS | HALF | {"dependency_group_id": 1}], "different sizes"),
        ([CONVS | {"total_sparsity": 0.5, "max_sparsity_per_layer": 0.2}], "cannot be reached"),
        ([CONVS | HALF, CONVS | {"exclude": True}], "leaves no weight"),
        ([], "list of entries"),
        ("[{", "not valid"),
        ("[" * 5000, "not valid"),
        ("absent.yaml", "Could not read absent.yaml"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(config, message):
    model = Net()
    with pytest.raises(prunus.PrunusError, match=message):
        prunus.sparsify(model, config=config)
    assert model.stem.weight.all()


def test_types_and_numbers_as_people_type_them():
    text = '[{"op_types": [" LINEAR "], "sparse_ratio": "0.5", "granularity": [2.0, "4"]}]'
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.arange(16.0).view(4, 4)
    assert prunus.sparsify(layer, config=text)[""]["weight"].sum(1).tolist() == [0, 0, 4, 4]
