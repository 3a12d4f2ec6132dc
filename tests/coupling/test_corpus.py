import copy

import identities
import pytest
import torch
from corpus import CASES

import prunus
from prunus.base.state import count_parameters

LIBRARIES = {
    "torchvision": "resnext50 densenet shufflenet_v2 convnext_tiny vit swin_v2 fasterrcnn mvit_v2",
    "timm": "test_nfnet resnest14d davit_tiny coat_lite_tiny levit_128s xcit_nano_12_p16_224",
    "transformers": """bert_qa deberta_v2 gpt2 bloom falcon llama phi3 gemma3_text mixtral
        deepseek_v3 mamba t5 whisper wav2vec2 wavlm swin detr llava sam""",
    "diffusers": "cogvideox_rotary unet_sd autoencoder_kl flux wan sana",
}
NAMES = [f"{library}/{name}" for library, names in LIBRARIES.items() for name in names.split()]
NAMES += [name for name in CASES if name.startswith("pattern/")]

# Halving every width leaves about 0.3. In these, an output, a literal or an unused layer holds one.
MOST_KEPT = {
    "pattern/data_dependent_branch": 0.7,
    "pattern/dataclass_output": 0.6,
    "pattern/flatten_literal": 0.55,
    "pattern/unused_layers": 0.7,
    "transformers/detr": 0.55,
    "transformers/llava": 0.6,
    "transformers/t5": 0.55,
    "transformers/wavlm": 0.8,
}


def build(name):
    case = CASES[name]()
    calls = (
        prunus.Inputs(*case.args, **case.kwargs),
        prunus.Inputs(*case.other_args, **case.other_kwargs),
    )
    return case.model, calls


@pytest.mark.parametrize("name", NAMES)
def test_halved_with_no_hints(name):
    model, calls = build(name)
    analysis = prunus.analyze(model, calls[0])
    identities.check_permutation(model, analysis.groups, calls[0])
    assert identities.check_zeroing(model, analysis, calls[0])
    pruned = copy.deepcopy(model)
    report = analysis.plan(ratio=0.5, kinds=identities.WIDTHS).apply(pruned)
    identities.check_abilities(model, pruned, calls)
    assert report.params_after == count_parameters(pruned)
    assert report.params_after / report.params_before <= MOST_KEPT.get(name, 0.45)


@pytest.mark.parametrize(
    ("name", "suffix", "kind", "size", "sections"),
    [
        ("transformers/gpt2", "mlp.c_fc", "hidden", 256, 1),
        ("transformers/gpt2", "wte", "residual", 64, 1),
        ("transformers/t5", "wi_0", "hidden", 160, 1),
        ("transformers/mamba", "in_proj", "hidden", 128, 1),
        ("transformers/llama_eager", "q_proj:heads", "heads", 8, 2),
        ("transformers/llama", "q_proj:kv_heads", "kv_heads", 4, 1),
        ("transformers/falcon", "query_key_value:heads", "heads", 4, 1),
        ("transformers/mixtral", "mlp.gate", "experts", 4, 1),
        ("timm/vit_tiny_patch16_224", "qkv:head_dim", "head_dim", 64, 4),
        ("torchvision/resnet18", "layer2.0.conv1", "hidden", 128, 1),
        ("torchvision/resnet18", "layer2.0.conv2", "residual", 128, 1),
        ("pattern/transformer_encoder", "in_proj_weight:heads", "heads", 4, 1),
    ],
)
def test_kinds(name, suffix, kind, size, sections):
    model, calls = build(name)
    groups = [g for g in prunus.analyze(model, calls[0]).groups if g.name.endswith(suffix)]
    assert {(g.kind, g.size, g.sections) for g in groups} == {(kind, size, sections)}


@pytest.mark.parametrize(
    "name",
    [
        "timm/vit_tiny_patch16_224",  # fused projection, the operator's own scale
        "transformers/llama",  # rotary positions, a stored scale
        "transformers/deberta_v2",  # written out, scaled by the traced size
        "transformers/gpt2",
        "torchvision/vit",
        "pattern/qkv_grouped_rotary",
        "pattern/einops_attention",
    ],
)
@torch.no_grad()
def test_smaller_heads_keep_the_attention_scale(name):
    model, calls = build(name)
    analysis = prunus.analyze(model, calls[0])
    plan = analysis.plan(ratio=0.5, kinds=["head_dim"])
    want = identities.outputs(identities.zeroed(model, analysis.groups, plan.keep), calls[1])
    plan.apply(model)
    assert identities.gap(identities.outputs(model, calls[1]), want) < 1e-4


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@torch.no_grad()
def test_removing_experts_equals_never_routing_to_them(implementation):
    model, calls = build("transformers/mixtral")
    model.set_experts_implementation(implementation)
    masked = copy.deepcopy(model)
    report = prunus.prune(model, calls[0], ratio=0.25, kinds=["experts"])
    assert model.config.num_local_experts == 3
    for layer, kept in zip(masked.model.layers, report.plan.keep.values(), strict=True):

        def route(router, args, result, kept=kept):
            weights, choice = result[0][:, kept].softmax(-1).topk(2)
            return result[0], weights / weights.sum(-1, True), torch.tensor(kept)[choice]

        layer.mlp.gate.register_forward_hook(route)
    assert identities.gap(*(identities.outputs(m, calls[1]) for m in (model, masked))) < 1e-4
