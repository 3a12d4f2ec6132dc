"""The public names, which every later release must keep. Additions pass, so list new ones."""

import importlib
import inspect
from dataclasses import asdict
from functools import reduce

import pytest
import torch
from training_support import EXAMPLE, Net

import prunus
from prunus.training.options import Options

SELECT = "kinds=None, only=None, ignore=None"
CALIBRATE = "data=None, distributed=True, more_examples=(), progress=None"
RANK = "importance=None, loss=None, global_ranking=False, max_memory=8 << 30, round_to=None"
DISTIL = "teacher, outputs='auto', temperature=1.0, hidden_weight=1.0, layers=None"
CALLBACK = "example=None, *, interval='step', **options"
SHOWN = {
    "to_dict": "self",
    "to_html": "self, *, title=None",
    "to_dot": "self, *, title=None",
    "export": "self, path, *, title=None",
}
SIGNATURES = {
    "prunus": {
        "analyze": "model, example, *, more_examples=()",
        "prune": (
            "model, example, *, ratio=None, keep_params=None, keep_macs=None, speedup=None, "
            "max_ratio=None, refit=None, steps=1, reestimate_bn=False, uniform=False, "
            f"{SELECT}, {CALIBRATE}, {RANK}"
        ),
        "drop_blocks": (
            f"model, example, *, names=None, ratio=None, whole_layers=False, {SELECT}, {CALIBRATE}"
        ),
        "sparsify": (
            "model, example=None, *, sparsity=None, pattern='unstructured', config=None, "
            f"{SELECT}, {CALIBRATE}, {RANK}"
        ),
        "shrink": "model, example, *, masks=None, exact=True, round_to=1, more_examples=()",
        "distill": (
            "model, example, *, data, steps, lr=1e-4, masks=None, accelerator=None, "
            f"progress=None, {DISTIL}"
        ),
        "compile": "model, *, dynamic=False, max_graphs=8, codegen=True",
        "save": "model, folder",
        "load": "folder, model=None",
        "save_masks": "masks, path",
        "load_masks": "path",
        "to_semi_structured": "model",
        "register_rule": "operator, signature",
        "Inputs": "*args, **kwargs",
        "Distillation": f"model, example, *, {DISTIL}",
        "Distillation.__call__": "self, batch",
        "GradualPruner": "model, example=None, *, optimizer, state=None, **options",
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
        "ModelPruning.apply_pruning": "self, amount",
        "ModelPruning.apply_lottery_ticket_hypothesis": "self",
        "ModelPruning.make_pruning_permanent": "self, module",
        "StructuredPruning": CALLBACK,
        "load_checkpoint": "path, model",
        "resize": "model, checkpoint",
    },
    "prunus.transformers": {"PruningCallback": CALLBACK, "load_checkpoint": "folder, model"},
}
# What GradualPruner and the callbacks take as ``**options``.
OPTIONS = {
    **dict.fromkeys(["ratio", "keep_macs", "keep_params", "sparsity", "masks", "max_ratio"]),
    **dict.fromkeys(["kinds", "only", "ignore", "round_to", "importance", "regularizer"]),
    **dict.fromkeys(["schedule", "start", "end", "every", "rewind_to"]),
    "shrink": True,
    "pattern": "unstructured",
    "global_ranking": False,
    "more_examples": (),
    "strength": 1e-4,
}
FIELDS = {
    "Analysis": "groups frozen blocks params macs notes",
    "Group": "name kind size sections multiple tied_to exact members",
    "Member": "tensor dim positions",
    "Frozen": "tensor dim reason",
    "Block": "name kind layer modules groups params macs droppable reason",
    "Plan": "keep dropped harm params macs",
    "Report": (
        "plan params_before params_after macs_before macs_after left_alone frozen notes speedup "
        "output_change"
    ),
    "GradualPruner": "steps masks plan figures",
    "Inputs": "args kwargs",
}


def breaks(promised, function):
    """The parameters through which a call that worked with ``promised`` would now differ."""
    old = inspect.signature(eval(f"lambda {promised}: None")).parameters
    new = inspect.signature(function).parameters
    found = []
    for index, (name, was) in enumerate(old.items()):
        now, is_keyword = new.get(name), was.kind in (was.KEYWORD_ONLY, was.VAR_KEYWORD)
        if (
            now is None
            or now.kind != was.kind
            or was.default not in (was.empty, now.default)
            or not (is_keyword or list(new).index(name) == index)
        ):
            found.append(name)
    added = (each for name, each in new.items() if name not in old)
    return found + [p.name for p in added if p.default is p.empty and "*" not in str(p)]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, c=2, *, y=0, x=1, **more: None, []),
        (lambda a=0, b=1, *, x=1: None, []),
        (lambda b=1, a=0, *, x=1: None, ["a", "b"]),
        (lambda a, *, b=1, x=2: None, ["b", "x"]),
        (lambda a, b=1, *, y: None, ["x", "y"]),
    ],
)
def test_additions_pass_and_changes_do_not(function, broken):
    assert breaks("a, b=1, *, x=1", function) == broken


@pytest.mark.parametrize("module", SIGNATURES)
def test_calls_that_worked_still_do(module):
    loaded = importlib.import_module(module)
    for name, promised in SIGNATURES[module].items():
        assert name.partition(".")[0] in loaded.__all__
        assert not breaks(promised, reduce(getattr, name.split("."), loaded)), name


def test_the_options_of_pruning_during_training():
    assert OPTIONS.items() <= asdict(Options()).items()


def test_the_fields_of_results():
    model = Net()
    analysis = prunus.analyze(model, EXAMPLE)
    optimizer = torch.optim.SGD(model.parameters())
    pruner = prunus.GradualPruner(model, analysis, optimizer=optimizer, ratio=0.5)
    group, report = analysis.groups[0], analysis.plan(ratio=0.5).apply(model)
    results = [analysis, group, group.members[0], analysis.frozen[0], analysis.blocks[0]]
    results += [report.plan, report, pruner, prunus.Inputs()]
    for result, (kind, names) in zip(results, FIELDS.items(), strict=True):
        assert kind in prunus.__all__ and isinstance(result, getattr(prunus, kind))
        assert [name for name in names.split() if not hasattr(result, name)] == []
    assert "PrunusError" in prunus.__all__ and issubclass(prunus.PrunusError, Exception)


@pytest.mark.parametrize("function", [prunus.sparsify, prunus.drop_blocks, Options])
def test_an_option_that_prune_has_too_has_its_default(function):
    ours, theirs = (inspect.signature(each).parameters for each in (function, prunus.prune))
    shared = ours.keys() & theirs.keys() - {"example"}
    assert {name: ours[name].default for name in shared} == {n: theirs[n].default for n in shared}
