"""The verbs on a simulated accelerator. ``test_simulated.py`` runs this file."""

import copy
import pickle

import accelerate
import pytest
import simulated
import torch
import torch.nn.functional as F
from calibration_support import error, mlp
from device_support import PEAKS, VERBS, Residual, llama, on_host
from torch import nn

import prunus

DEVICE, OTHER = "sim:0", "sim:1"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_device_is_strict():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2, device=OTHER)


@pytest.mark.parametrize("verb", VERBS)
def test_with_data_on_the_cpu_and_no_float64_a_verb_does_as_well_as_on_the_cpu(verb):
    dense, data = Residual().eval(), list(torch.randn(8, 64, 16))
    here, there = copy.deepcopy(dense), copy.deepcopy(dense).to(DEVICE)
    VERBS[verb](here, data[0], data)
    with simulated.setting(simulated.lacks_float64, 1):
        VERBS[verb](there, data[0], data)
    assert {str(tensor.device) for tensor in there.parameters()} == {DEVICE}
    lost = error(lambda x: there(x.to(DEVICE)).cpu(), dense, data[0])
    assert 0 < lost < 1.5 * error(here, dense, data[0])


def test_a_cnn_is_pruned_saved_and_loaded(tmp_path):
    def build():
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3)
        return nn.Sequential(*layers).eval().to(DEVICE)

    model, data = build(), list(torch.randn(4, 4, 3, 8, 8))
    prunus.prune(model, data[0], keep_macs=0.6, data=data, reestimate_bn=True)
    prunus.save(model, tmp_path / "saved")
    assert model[0].out_channels < 16
    torch.testing.assert_close(on_host(prunus.load(tmp_path / "saved", build())), on_host(model))


def test_labels_follow_the_output():
    model = mlp(8, 32, 4).to(DEVICE)
    data = [(torch.randn(16, 8), torch.randint(4, (16,))) for _ in range(4)]
    options = {"data": data, "importance": "taylor", "ratio": 0.5}
    prunus.prune(
        model, data[0][0], loss=lambda out, batch: F.cross_entropy(out, batch[1]), **options
    )
    assert model[0].out_features == 16


def test_the_teacher_may_be_on_another_device():
    model = nn.Sequential(mlp(8, 32), nn.ReLU(), mlp(32, 4)).to(DEVICE)
    teacher, data = copy.deepcopy(model).to(OTHER), list(torch.randn(4, 32, 8))
    prunus.prune(model, data[0], ratio=0.5)
    recovery = prunus.distill(model, data[0], teacher=teacher, data=data, steps=20, lr=1e-2)
    assert recovery.loss_after < recovery.loss_before


def test_uniform_on_two_devices():
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    second = ["model.layers.1", "model.norm", "lm_head"]
    places = dict.fromkeys(first, DEVICE) | dict.fromkeys(second, OTHER)
    model = accelerate.dispatch_model(llama(), places, skip_keys="past_key_values")
    data = list(torch.randint(64, (4, 2, 8)))
    prunus.prune(model, data[0].to(DEVICE), ratio=0.5, kinds="hidden", uniform=True, data=data)
    assert model.config.intermediate_size == 64
    assert str(model.model.layers[1].mlp.up_proj.weight.device) == OTHER


@pytest.mark.parametrize("main", [DEVICE, 0])
def test_an_offloaded_model_is_offloaded_again(main, tmp_path):
    dense, data = llama(tie_word_embeddings=True), list(torch.randint(64, (4, 2, 8)))
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], main)
    places |= {"lm_head": main, "model.layers.0": "cpu", "model.layers.1": "disk"}
    model = accelerate.dispatch_model(
        copy.deepcopy(dense), places, offload_dir=tmp_path, skip_keys="past_key_values"
    )
    for each, example in (dense, data[0]), (model, data[0].to(DEVICE)):
        prunus.prune(each, example, ratio=0.5, kinds="hidden", uniform=True, data=data)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model(data[0].to(DEVICE)).logits.cpu(), dense(data[0]).logits)
    prunus.save(model, tmp_path / "saved")
    torch.testing.assert_close(on_host(prunus.load(tmp_path / "saved")), on_host(dense))


def test_streaming_sends_the_products_to_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("prunus.calibration.forecast.PROBE", 8)  # a product that is only timed
    model, data = Residual(depth=8, width=256, inner=256).eval(), list(torch.randn(4, 64, 256))
    wanted, size = copy.deepcopy(model), sum(each.nbytes for each in model.parameters())
    prunus.prune(wanted, data[0], ratio=0.5, data=data)
    before = simulated.bytes_held()
    with prunus.streaming(tmp_path, DEVICE):
        simulated.peak.value = before
        prunus.prune(model, data[0], ratio=0.5, data=data)
    assert 0 < simulated.peak.value - before < size
    assert error(model, wanted, data[0]) < 1e-3


@pytest.mark.parametrize("verb", PEAKS)
def test_the_device_holds_the_weights_about_once(verb):
    before = simulated.bytes_held()
    model = Residual(depth=40, width=64, inner=64).eval().to(DEVICE, torch.bfloat16)
    simulated.peak.value = simulated.bytes_held()
    weights = simulated.peak.value - before
    PEAKS[verb](model, torch.randn(2, 64).to(DEVICE, torch.bfloat16))
    assert simulated.peak.value - before < 1.3 * weights


def test_compiling_two_shapes_holds_the_weights_about_twice():
    before = simulated.bytes_held()
    model = mlp(*[128] * 21).to(DEVICE, torch.bfloat16)
    simulated.peak.value = simulated.bytes_held()
    weights, x = simulated.peak.value - before, torch.randn(2, 128).to(DEVICE, torch.bfloat16)
    fast = prunus.compile(model, codegen=False)
    with torch.no_grad():
        for each in x, x[:1]:
            torch.testing.assert_close(fast(each).cpu(), model(each).cpu(), rtol=0.05, atol=0.01)
    assert fast.compilations == 2
    assert simulated.peak.value - before < 2.2 * weights


def test_masks_arrive_on_the_device_however_they_are_read():
    model = mlp(8, 16, 4).to(DEVICE, torch.bfloat16)
    masks = prunus.sparsify(model, sparsity=0.5)["0"]
    found = [masks["weight"], masks.get("weight"), *masks.values(), *dict(masks).values()]
    found += [*{**masks}.values(), *(masks | {}).values(), masks.copy()["weight"]]
    assert all(each is found[0] for each in found)
    assert found[0].dtype == torch.bfloat16
    assert torch.equal(found[0] != 0, model[0].weight != 0)
    assert masks.pop("weight") is found[0]
    assert pickle.loads(pickle.dumps(masks)) == {}


def test_running_out_of_memory_is_reported_and_changes_nothing():
    data, refusals = list(torch.randn(4, 128, 16)), 0
    for room in (1_000, 20_000, 80_000, 160_000, 240_000, 10_000_000):
        model = Residual().eval().to(DEVICE)
        before = on_host(model)
        try:
            with simulated.setting(simulated.capacity, simulated.bytes_held() + room):
                report = prunus.prune(model, data[0][:2], keep_params=0.6, data=data)
        except prunus.PrunusError as problem:
            assert isinstance(problem, torch.OutOfMemoryError)
            torch.testing.assert_close(on_host(model), before, rtol=0, atol=0)
            refusals += 1
        else:
            assert "memory" not in str(report.notes)
    assert 3 <= refusals < 6


def test_a_rollback_brings_back_parked_weights_and_shared_storage():
    model, x = Residual().eval().to(DEVICE), torch.randn(8, 16)
    before, alias = on_host(model), model.layers[0][0].weight.detach()

    def interrupt(stage, done, total):
        if model.layers[0][0].out_features < 32:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prunus.prune(model, x, ratio=0.5, data=[x], progress=interrupt)
    torch.testing.assert_close(on_host(model), before, rtol=0, atol=0)
    assert model.layers[0][0].weight.data_ptr() == alias.data_ptr()


def test_an_undo_without_room_leaves_the_old_values_on_the_cpu():
    model, x = Residual().eval().to(DEVICE), torch.randn(8, 16)
    before = on_host(model)

    def crowd(stage, done, total):
        if model.layers[0][0].out_features < 32:
            simulated.capacity.value = 5000

    with (
        simulated.setting(simulated.capacity, 0),
        pytest.warns(match="back on the CPU"),
        pytest.raises(prunus.PrunusError),
    ):
        prunus.prune(model, x, ratio=0.5, data=[x], progress=crowd)
    torch.testing.assert_close(on_host(model), before, rtol=0, atol=0)


def test_timing_waits_for_the_devices_in_use(monkeypatch):
    waited = set()
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.add)
    prunus.trade_off(mlp(8, 32, 4).to(OTHER), torch.randn(2, 8), data=list(torch.randn(4, 8, 8)))
    assert waited == {torch.device(OTHER)}
