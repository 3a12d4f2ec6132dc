"""The verbs on a real GPU. Its compiler tests are in ``tests/compiler/test_cuda.py``."""

import copy
import gc

import accelerate
import identities
import model_folders as folders
import pytest
import torch
import torch.nn.functional as F
from calibration_support import error, mlp
from corpus import CASES
from device_support import PEAKS, VERBS, Residual, llama, on_host
from torch import nn

import prunus
from prunus.base.precision import full_precision
from prunus.cli import main

GPU = "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moved(call, dtype):
    return call.map(lambda x: x.to(GPU, dtype if x.is_floating_point() else None))


def outline(analysis):
    return {(group.name, group.kind, group.size) for group in analysis.groups}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_model_has_the_groups_that_it_has_on_the_cpu_and_loses_half_of_each(name, dtype):
    case = CASES[name]()
    model, call = case.model, prunus.Inputs(*case.args, **case.kwargs)
    wanted = prunus.analyze(model, call)
    model, call = model.to(GPU, dtype), moved(call, dtype)
    try:
        call(model)
    except RuntimeError as problem:
        pytest.skip(f"the dense model does not run: {problem}")
    analysis = prunus.analyze(model, call)
    assert outline(analysis) == outline(wanted)
    if dtype == torch.float32:
        with full_precision():
            identities.check_zeroing(model, analysis, call)
    if any(group.kind in identities.WIDTHS for group in analysis.groups):
        pruned = copy.deepcopy(model)
        analysis.plan(ratio=0.5, kinds=identities.WIDTHS).apply(pruned)
        identities.check_abilities(model, pruned, [call])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("verb", VERBS)
def test_with_data_on_the_cpu_a_verb_does_as_well_as_on_the_cpu(verb, dtype):
    dense, data = Residual().eval().to(dtype), list(torch.randn(8, 64, 16, dtype=dtype))
    here, there = copy.deepcopy(dense), copy.deepcopy(dense).to(GPU)
    for model in here, there:
        VERBS[verb](model, data[0], data)
    assert {tensor.device.type for tensor in there.parameters()} == {GPU}
    lost = error(lambda x: there(x.to(GPU)).cpu(), dense, data[0])
    assert 0 < lost < 1.5 * error(here, dense, data[0])


LANGUAGE_VERBS = {
    "high effort": lambda m, x, data: prunus.prune(m, x, ratio=0.25, data=data, effort="high"),
    "width and depth": lambda m, x, data: prunus.prune(
        m, x, keep_macs=0.7, kinds=["hidden", "heads", "blocks"], data=data
    ),
    "uniform": lambda m, x, data: prunus.prune(m, x, ratio=0.5, uniform=True, data=data),
    "layers": lambda m, x, data: prunus.drop_blocks(
        m, x, ratio=0.34, data=data, whole_layers=True, refit=True
    ),
    "floor": lambda m, x, data: prunus.prune(m, x, min_agreement=0.5, data=data),
    "2:4": lambda m, x, data: prunus.sparsify(m, x, pattern="2:4", data=data),
    "8 bits": lambda m, x, data: prunus.prune(m, x, ratio=0.25, bits=8, data=data),
    "4 bits": lambda m, x, data: prunus.quantize(m, x, bits=4, data=data),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("verb", LANGUAGE_VERBS)
def test_a_language_model_is_changed_saved_and_loaded(verb, dtype, tmp_path):
    model = folders.transformer("LlamaForCausalLM", num_hidden_layers=3).to(GPU, dtype)
    data = list(torch.randint(3, folders.VOCAB, (8, 4, 24)))
    ids = data[0].to(GPU)
    dense = model(ids).logits
    LANGUAGE_VERBS[verb](model, data[0], data)
    prunus.save(model, tmp_path / "saved")
    logits = model(ids).logits
    assert 0 < (logits - dense).norm() < dense.norm()
    torch.testing.assert_close(prunus.load(tmp_path / "saved").to(GPU)(ids).logits, logits)


def cnn():
    def block(inputs):
        return nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    return nn.Sequential(*block(3), *block(32), *block(32), *head).to(GPU)


@pytest.mark.parametrize(
    "options",
    [{"effort": "high"}, {"reestimate_bn": True}, {"importance": "taylor"}, {"bits": 8}],
    ids=str,
)
def test_a_cnn_in_channels_last_with_tf32_on(options, request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model, data = cnn().to(memory_format=torch.channels_last), list(torch.randn(8, 8, 3, 16, 16))
    torch.optim.swa_utils.update_bn(data, model, GPU)
    dense = copy.deepcopy(model.eval())
    prunus.prune(model, data[0], keep_macs=0.6, data=data, **options)
    assert model[3].weight.numel() < dense[3].weight.numel()
    assert error(model, dense, data[0].to(GPU)) < 1
    assert torch.get_float32_matmul_precision() == "high"


def test_cudnn_s_recurrent_layers_are_ranked_by_gradients():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(8, 32, 2, batch_first=True), nn.Linear(32, 4)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model, data = Tagger().eval().to(GPU), list(torch.randn(4, 4, 6, 8))
    prunus.prune(model, data[0], ratio=0.5, data=data, importance="taylor")
    assert model.lstm.hidden_size == 16
    there = model(data[0].to(GPU)).cpu()
    torch.testing.assert_close(there, model.cpu()(data[0]), rtol=0, atol=2e-3)


def test_a_speedup_is_measured_on_the_gpu():
    model, x = mlp(2048, 8192, 2048).to(GPU), torch.randn(4096, 2048, device=GPU)
    prunus.prune(model, x, speedup=1.5)
    assert model[0].out_features < 8192


def test_the_teacher_may_be_on_the_cpu():
    teacher, data = nn.Sequential(mlp(8, 32), nn.ReLU(), mlp(32, 4)), list(torch.randn(4, 32, 8))
    model = copy.deepcopy(teacher).to(GPU)
    prunus.prune(model, data[0], ratio=0.5)
    recovery = prunus.distill(model, data[0], teacher=teacher, data=data, steps=20, lr=1e-2)
    assert recovery.loss_after < recovery.loss_before


@pytest.mark.parametrize("goal", [{"ratio": 0.5, "importance": "fisher"}, {"sparsity": 0.5}])
@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_training_with_autocast_a_scaler_and_an_average(kind, goal):
    model, x = cnn(), torch.randn(32, 3, 8, 8, device=GPU)
    labels = x[:, 0].mean((1, 2)).gt(0).long()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **{kind: True})
    average, scaler = torch.optim.swa_utils.AveragedModel(model), torch.amp.GradScaler(GPU)
    pruner = prunus.GradualPruner(
        model, x, optimizer=optimizer, start=5, end=30, copies=[average], **goal
    )
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast(GPU):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        average.update_parameters(model)
        pruner.step()
    assert pruner.done and loss < 0.3
    for each in model, average.module:
        assert each[3].weight.count_nonzero() <= 0.55 * 32 * 32 * 9


def test_lightning_in_mixed_precision_resumes(tmp_path):
    import lightning

    from prunus.lightning import StructuredPruning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = cnn().cpu()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = [(torch.randn(8, 3, 8, 8), torch.randint(4, (8,))) for _ in range(6)]
    loader, saved, widths = torch.utils.data.DataLoader(data, batch_size=None), None, []
    for epochs in 1, 3:
        model, pruning = Classifier(), StructuredPruning(data[0][0], ratio=0.5, start=0, end=15)
        settings = {"precision": "16-mixed", "logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            accelerator=GPU, devices=1, max_epochs=epochs, callbacks=[pruning], **settings
        )
        trainer.fit(model, loader, ckpt_path=saved)
        trainer.save_checkpoint(saved := tmp_path / "run.ckpt")
        widths.append(model.net[3].out_channels)
    assert 32 > widths[0] > widths[1] == 16


def test_an_offloaded_model_is_offloaded_again(tmp_path):
    dense, data = llama(tie_word_embeddings=True), list(torch.randint(64, (4, 2, 8)))
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = accelerate.dispatch_model(
        copy.deepcopy(dense), places, offload_dir=tmp_path, skip_keys="past_key_values"
    )
    for each, example in (dense, data[0]), (model, data[0].to(GPU)):
        prunus.prune(each, example, ratio=0.5, kinds="hidden", uniform=True, data=data)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    logits = model(data[0].to(GPU)).logits.cpu()
    torch.testing.assert_close(logits, dense(data[0]).logits, rtol=0, atol=1e-3)


def test_streaming_gives_the_result_of_a_run_in_memory(tmp_path):
    model, data = Residual(depth=8, width=256, inner=256).eval(), list(torch.randn(4, 64, 256))
    wanted = copy.deepcopy(model)
    prunus.prune(wanted, data[0], ratio=0.5, data=data)
    torch.cuda.reset_peak_memory_stats()
    with prunus.streaming(tmp_path, GPU):
        prunus.prune(model, data[0], ratio=0.5, data=data)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert error(model, wanted, data[0]) < 1e-3


@pytest.mark.parametrize("verb", PEAKS)
def test_the_gpu_holds_the_weights_about_once(verb):
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.device(GPU):
        model = Residual(depth=64, width=2048, inner=2048).eval().bfloat16()
    weights = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    PEAKS[verb](model, torch.randn(2, 2048).to(GPU, torch.bfloat16))
    assert (torch.cuda.max_memory_allocated() - before) / weights < 1.3


def test_running_out_of_memory_is_reported_and_changes_nothing():
    model, data = mlp(256, 8192, 256).to(GPU), list(torch.randn(4, 128, 256))
    before = on_host(model)
    model(data[0].to(GPU))
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (200 << 20)  # the statistics take 256 MiB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError) as raised:
            prunus.prune(model, data[0], ratio=0.5, data=data)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(raised.value, prunus.PrunusError)
    torch.testing.assert_close(on_host(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_model_on_the_gpu_is_exported_to_onnx(bits, tmp_path):
    import onnxruntime

    model, data = cnn().eval(), list(torch.randn(4, 8, 3, 16, 16))
    prunus.prune(model, data[0], ratio=0.5, data=data, bits=bits)
    prunus.export(model, tmp_path / "model.onnx", data[0])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (got,) = session.run(None, {session.get_inputs()[0].name: data[1].numpy()})
    want = model(data[1].to(GPU)).cpu()
    torch.testing.assert_close(torch.from_numpy(got), want, rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    "command",
    [
        "prune --keep-macs 0.7 --distill-steps 2 --bits 8",
        "prune --ratio 0.5 --uniform --stream",
        "prune --drop-blocks 0.5 --dtype bfloat16",
        "quantize --bits 4 --stream",
        "sparsify --pattern 2:4",
    ],
)
def test_a_command_saves_a_model_that_compares_with_its_source(command, tmp_path):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--data", str(text), "--length", "16", "--device", GPU])
        assert stop.value.code == 0

    source = folders.transformer_folder(tmp_path / "in", "LlamaForCausalLM")
    text, words = tmp_path / "a.txt", folders.WORDS.split()[3:]
    text.write_text(" ".join(words[i] for i in torch.randint(len(words), (900,))))
    verb, *options = command.split()
    run(verb, source, *options, "--out", tmp_path / "out")
    run("compare", source, tmp_path / "out")
