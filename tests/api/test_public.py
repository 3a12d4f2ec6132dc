"""What docs/api.md promises, and every later release must keep. Add to these lists, and never
change or remove a public entry. A new attribute fails here until it is called public or internal.
"""

import importlib
import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest
import torch
import typer.main
from training_support import EXAMPLE, Net

import prunus
from prunus.api.distill import Recovery
from prunus.api.export import Export
from prunus.cli import app, main
from prunus.cuts.plan.plan import Speedup

PAGE = Path(__file__).parents[2] / "docs" / "api.md"

SELECT = "kinds=None, only=None, ignore=None"
CALIBRATE = "data=None, distributed=True, more_examples=(), progress=None"
RANK = "importance=None, loss=None, global_ranking=False, max_memory=8 << 30, round_to=None"
DISTIL = "teacher, outputs='auto', temperature=1.0, hidden_weight=1.0, layers=None"
SCHEDULE = (
    "ratio=None, keep_macs=None, keep_params=None, sparsity=None, masks=None, shrink=True, "
    "pattern='unstructured', global_ranking=False, max_ratio=None, round_to=None, "
    "more_examples=(), schedule=None, start=None, end=None, every=None, importance=None, "
    f"regularizer=None, strength=1e-4, rewind_to=None, copies=(), {SELECT}"
)
CALLBACK = f"example=None, *, interval='step', {SCHEDULE}"
SHOWN = {
    "to_dict": "self",
    "to_html": "self, *, title=None",
    "to_dot": "self, *, title=None",
    "export": "self, path, *, title=None",
}
SIGNATURES = {
    "prunus": {
        "analyze": "model, example=None, *, more_examples=()",
        "prune": (
            "model, example=None, *, ratio=None, keep_params=None, keep_macs=None, speedup=None, "
            "min_score=None, score=None, min_agreement=None, effort='normal', "
            "keep_bytes=None, bits=None, "
            "max_ratio=None, refit=None, steps=1, reestimate_bn=False, uniform=False, target=None, "
            f"{SELECT}, {CALIBRATE}, {RANK}"
        ),
        "drop_blocks": (
            "model, example=None, *, "
            "refit=None, effort='normal', max_memory=8 << 30, "
            f"names=None, ratio=None, whole_layers=False, {SELECT}, {CALIBRATE}"
        ),
        "trade_off": (
            "model, example=None, *, score=None, keep_macs=None, effort='normal', max_ratio=None, "
            "bits=None, "
            f"round_to=None, uniform=False, max_memory=8 << 30, {SELECT}, {CALIBRATE}"
        ),
        "streaming": "folder, device='cpu'",
        "sparsify": (
            "model, example=None, *, sparsity=None, pattern='unstructured', config=None, "
            f"{SELECT}, {CALIBRATE}, {RANK}"
        ),
        "quantize": (
            "model, example=None, *, "
            "bits=8, group_size=None, activations='auto', move_outliers=True, "
            f"only=None, ignore=None, max_memory=8 << 30, {CALIBRATE}"
        ),
        "shrink": "model, example=None, *, masks=None, exact=True, round_to=1, more_examples=()",
        "distill": (
            "model, example=None, *, data, steps, lr=1e-4, masks=None, accelerator=None, "
            f"progress=None, {DISTIL}"
        ),
        "compile": "model, *, dynamic=None, max_graphs=8, codegen=True, cache=True, "
        "background=False, cuda_graphs=True",
        "export": "model, path, example=None, *, converter=None",
        "trim_vocabulary": "model, tokenizer, texts",
        "convert_lora": "pruned, lora",
        "register_library": "library",
        "keep_pruned": "model",
        "save": "model, folder",
        "load": "folder, model=None",
        "save_masks": "masks, path",
        "load_masks": "path",
        "to_semi_structured": "model",
        "register_rule": "operator, signature",
        "Inputs": "*args, **kwargs",
        "Distillation": f"model, example, *, {DISTIL}",
        "Distillation.__call__": "self, batch",
        "GradualPruner": f"model, example=None, *, optimizer, state=None, {SCHEDULE}",
        "GradualPruner.step": "self",
        "GradualPruner.remove": "self",
        "GradualPruner.state_dict": "self",
        "GradualPruner.load_state_dict": "self, state",
        "Analysis.plan": f"self, *, ratio, round_to=None, {SELECT}",
        "Analysis.plan_without": "self, names",
        "Plan.apply": "self, model, example=None",
        "Plan.to_json": "self",
        "Plan.from_json": "text",
        **{f"{kind}.{key}": text for kind in ("Analysis", "Report") for key, text in SHOWN.items()},
    },
    "prunus.lightning": {
        "ModelPruning": (
            "pruning_fn, parameters_to_prune=(), parameter_names=None, "
            "use_global_unstructured=True, amount=0.5, apply_pruning=True, "
            "make_pruning_permanent=True, use_lottery_ticket_hypothesis=True, "
            "resample_parameters=False, pruning_dim=None, pruning_norm=None, verbose=0, "
            "prune_on_train_epoch_end=True"
        ),
        "ModelPruning.filter_parameters_to_prune": "self, parameters_to_prune=()",
        "ModelPruning.sanitize_parameters_to_prune": (
            "pl_module, parameters_to_prune=(), parameter_names=()"
        ),
        "ModelPruning.apply_pruning": "self, amount",
        "ModelPruning.apply_lottery_ticket_hypothesis": "self",
        "ModelPruning.make_pruning_permanent": "self, module",
        "StructuredPruning": CALLBACK,
        "load_checkpoint": "path, model",
        "resize": "model, checkpoint",
    },
    "prunus.transformers": {"PruningCallback": CALLBACK, "load_checkpoint": "folder, model"},
}
RESULTS = {"Analysis", "Group", "Member", "Frozen", "Block", "Plan", "Report"}
FIELDS = {
    "Analysis": "groups frozen blocks params macs notes",
    "Group": "name kind size sections multiple tied_to exact members",
    "Member": "tensor dim positions",
    "Frozen": "tensor dim reason operator",
    "Block": "name kind layer modules groups params macs droppable reason",
    "Plan": "keep dropped harm params macs",
    "Report": (
        "plan params_before params_after macs_before macs_after left_alone frozen notes speedup "
        "output_change quality"
    ),
    "A report's quality": "measure before after samples ruined agreement held_out",
    "The result of trade_off": "points to_dict export",
    "A point of trade_off": "params macs bytes seconds score quality report apply to_dict",
    "A report's speedup": "factor spread seconds_before seconds_after",
    "The result of export": "path bytes inputs difference notes",
    "The result of distill": "steps loss_before loss_after",
    "The result of compile": "compilations refresh warm_up",
    "Inputs": "args kwargs",
    "GradualPruner": "steps done masks plan figures",
    "StructuredPruning": "pruner",
    "PruningCallback": "pruner",
    "ModelPruning": "",
}
# prunus's packages share these, so they have no underscore. They are free to change.
INTERNAL = {
    "Analysis": (
        "model findings structure depth uniform selection counts_for plan_for require_sound"
    ),
    "Group": "atom section_size",
    "Member": "layout atoms",
    "Plan": "cuts widths checks frozen left_alone notes blocks scores of_units then apply_in",
    "Report": "curves title then noting judged",
    "The result of compile": "original",
    "Inputs": "map call_directly",
    "ModelPruning": "pruner amount pruning_fn PARAMETER_NAMES",
}
LOADING = "--input --subfolder --random-weights --device=cpu --dtype --json"
DATA = "--data --column --samples --length=256 --batch-size=8"
CHOOSING = "--out --kinds --only --ignore --round-to --importance --global-ranking"
COMMANDS = {
    "inspect": f"model {LOADING} --weights --report",
    "prune": (
        f"model {LOADING} {DATA} {CHOOSING} --ratio --keep-params --keep-macs --speedup "
        "--target --vocabulary --min-agreement --effort=normal "
        "--max-ratio --drop-blocks --whole-layers --no-calibration --refit --steps=1 "
        "--reestimate-bn --max-memory=8 --uniform --distill-steps --distill-lr=0.0001 --report "
        "--bits --group-size --stream --keep-bytes"
    ),
    "quantize": (
        f"model {LOADING} {DATA} --out --bits=8 --group-size --activations=auto --only --ignore "
        "--move-outliers/--no-move-outliers=True --no-calibration --max-memory=8 --report "
        "--stream"
    ),
    "sparsify": f"model {LOADING} {DATA} {CHOOSING} --sparsity --pattern=unstructured --config",
    "shrink": f"model {LOADING} --out --masks --exact/--inexact=True --round-to=1 --report",
    "trade-off": (
        f"model {LOADING} {DATA} --keep-macs --plot --effort=normal --max-ratio --kinds --only "
        "--ignore --round-to --uniform --max-memory=8"
    ),
    "compare": f"dense pruned {LOADING} {DATA} --label-column --seconds=2",
    "export": f"model {LOADING} --out --converter",
    "bench": f"model {LOADING} --threads --seconds=5 --torch-compile",
}
SAVED = (
    "model example out plain params_before params_after macs_before macs_after groups blocks "
    "dropped dropped_layers harm left_alone frozen notes"
)
# Those of bench are in compiler/test_bench.py.
JSON_KEYS = {
    "inspect {net}": "model example params macs groups blocks frozen notes",
    "prune {net} --ratio 0.5 --out new": SAVED,
    "shrink {net} --out new": f"{SAVED} output_change",
    "sparsify {net} --sparsity 0.5 --out new": "model out masks zeros weights sparsity",
    "compare {net} {net} --seconds 0": "example threads speedup dense pruned",
}
SIDE_KEYS = "model params macs weight_bytes activation_bytes latency_ms latency_spread_ms"


def documented(heading):
    """The names in each row of the table under this heading."""
    section = PAGE.read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `?(.+?)`? \| (`.*) \|$", section, re.M)
    return {row: set(re.findall(r"`(\w+)`", names)) for row, names in rows}


def public(kind):
    methods = (name.partition(".") for names in SIGNATURES.values() for name in names)
    own = {method for owner, _, method in methods if owner == kind and method}
    return own | set(FIELDS[kind].split())


def assert_has_only_what_is_listed(kind, value, inherited=()):
    found = {name for name in dir(value) if not name.startswith("_")}.difference(inherited)
    assert found == public(kind) | set(INTERNAL.get(kind, "").split()), kind


def parameters(function):
    """Each one's kind and default, and its position where that matters."""
    found = inspect.signature(function).parameters.values()
    return {
        p.name: (p.kind, p.default, index if p.kind <= p.VAR_POSITIONAL else None)
        for index, p in enumerate(found)
    }


@pytest.mark.parametrize("module", SIGNATURES)
def test_names_and_signatures(module):
    loaded, pinned = importlib.import_module(module), SIGNATURES[module]
    names = {name.partition(".")[0] for name in pinned}
    names |= {*RESULTS, "PrunusError", "Library", "Preprocessing"} if module == "prunus" else set()
    assert set(loaded.__all__) == names == documented("Names")[module]
    for name, promised in pinned.items():
        function = reduce(getattr, name.split("."), loaded)
        assert parameters(function) == parameters(eval(f"lambda {promised}: None")), name


def test_the_page_lists_the_pinned_attributes():
    assert documented("Attributes") == {kind: public(kind) for kind in FIELDS}


def test_the_attributes_of_results():
    model = Net().eval()
    analysis = prunus.analyze(model, EXAMPLE)
    optimizer = torch.optim.SGD(model.parameters())
    pruner = prunus.GradualPruner(model, analysis, optimizer=optimizer, ratio=0.5)
    group, report = analysis.groups[0], analysis.plan(ratio=0.5).apply(model)
    results = [analysis, group, group.members[0], analysis.frozen[0], analysis.blocks[0]]
    for result in (*results, report.plan, report, pruner, prunus.Inputs()):
        assert type(result) is getattr(prunus, type(result).__name__)
        assert_has_only_what_is_listed(type(result).__name__, result)
    assert_has_only_what_is_listed("A report's speedup", Speedup(2, 0, 2, 1))
    assert_has_only_what_is_listed("The result of distill", Recovery(1, 2, 1))
    assert_has_only_what_is_listed("The result of export", Export(Path("a.onnx"), 1))
    fast = prunus.compile(model)
    assert_has_only_what_is_listed("The result of compile", fast, dir(model))


def test_the_attributes_of_callbacks():
    from lightning import Callback
    from transformers import TrainerCallback

    from prunus.lightning import ModelPruning, StructuredPruning
    from prunus.transformers import PruningCallback

    hooks = dir(Callback) + dir(TrainerCallback)
    for each in ModelPruning("l1_unstructured"), StructuredPruning(ratio=0.5):
        assert_has_only_what_is_listed(type(each).__name__, each, hooks)
    assert_has_only_what_is_listed("PruningCallback", PruningCallback(ratio=0.5), hooks)


@pytest.mark.parametrize("function", [prunus.sparsify, prunus.drop_blocks, prunus.GradualPruner])
def test_an_option_that_prune_has_too_has_its_default(function):
    ours, theirs = (inspect.signature(each).parameters for each in (function, prunus.prune))
    shared = ours.keys() & theirs.keys() - {"example"}
    assert {name: ours[name].default for name in shared} == {n: theirs[n].default for n in shared}


def test_commands_and_their_options():
    def spelt(option):
        flags = "/".join(option.opts + option.secondary_opts)
        return f"{flags}={option.default}" if option.default else flags

    commands = typer.main.get_command(app).commands
    found = {name: set(map(spelt, command.params)) for name, command in commands.items()}
    assert found == {name: set(options.split()) for name, options in COMMANDS.items()}


@pytest.mark.parametrize("line", JSON_KEYS)
def test_the_keys_of_json_output(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from training_support import mlp")
    with pytest.raises(SystemExit) as stop:
        main([*line.format(net="net.py:mlp").split(), "--input", "2x8", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert stop.value.code == 0 and set(result) == set(JSON_KEYS[line].split())
    assert "dense" not in result or set(result["dense"]) == set(SIDE_KEYS.split())
