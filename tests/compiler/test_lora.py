import pytest
import torch
from compiler_support import Function, Net, add_lora, assert_follows, images, lora_layers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from torch import nn

import prunus

peft = pytest.importorskip("peft")

TARGETS = ["conv", "mix", "hidden", "head"]


def test_random_edits_and_calls_agree_with_eager():
    # The views outlive the examples, so that one graph has to serve every history.
    model, inputs = Net(), [images(), images(1, 5)]
    views = [prunus.compile(model, codegen=False) for _ in range(2)]
    names, seeds = st.sampled_from("abc"), st.integers(0, 99)

    class Edits(RuleBasedStateMachine):
        @rule(view=st.sampled_from([0, 1]), which=st.sampled_from([0, 1]))
        def call(self, view, which):
            assert_follows(views[view], model, inputs[which])
            assert views[view].compilations <= len(inputs)

        @rule(seed=seeds, assign=st.booleans())
        def load(self, seed, assign):
            torch.manual_seed(seed)
            state = {k: v.flip(0) if v.ndim else v for k, v in model.state_dict().items()}
            model.load_state_dict(state, assign=assign)

        @rule(seed=seeds)
        def edit(self, seed):
            weights = list(model.parameters())
            weights[seed % len(weights)].data.mul_(-0.9).add_(0.01)

        @rule(name=names, rank=st.integers(1, 5), on=st.sets(st.sampled_from(TARGETS), min_size=1))
        def add(self, name, rank, on):
            self.unmerge()
            if name not in getattr(model, "peft_config", {}):
                add_lora(model, name, sorted(on), rank)

        @rule(active=st.sets(names))
        def switch(self, active):
            for layer in lora_layers(model):
                layer.set_adapter(sorted(active))

        @rule(name=names, scale=st.sampled_from([0.0, 0.5, -1.0]))
        def rescale(self, name, scale):
            for layer in lora_layers(model):
                layer.set_scale(name, scale)

        @rule(enabled=st.booleans())
        def enable(self, enabled):
            for layer in lora_layers(model):
                layer.enable_adapters(enabled)

        @rule()
        def merge(self):
            for layer in lora_layers(model):
                if not layer.merged:
                    layer.merge()

        @rule()
        def unmerge(self):
            for layer in lora_layers(model):
                if layer.merged:
                    layer.unmerge()

        @rule()
        def unload(self):
            for name in TARGETS:
                layer = getattr(model, name)
                setattr(model, name, getattr(layer, "base_layer", layer))
            vars(model).pop("peft_config", None)

        def teardown(self):
            self.call(0, 0)
            self.unload()
            torch.manual_seed(0)
            model.load_state_dict(Net().state_dict())

    limits = settings(max_examples=40, stateful_step_count=30, derandomize=True, deadline=None)
    run_state_machine_as_test(Edits, settings=limits)


def test_a_peft_model_switches_disables_and_merges_without_compiling():
    def config(rank):
        return peft.LoraConfig(r=rank, target_modules=TARGETS[rank % 2 :], init_lora_weights=False)

    model, x = peft.get_peft_model(Net(), config(2), "a").eval(), images()
    fast = prunus.compile(model)
    with_a = assert_follows(fast, model, x)
    model.add_adapter("b", config(3))
    model.set_adapter("b")
    assert not torch.allclose(assert_follows(fast, model.eval(), x), with_a)
    with model.disable_adapter():
        assert_follows(fast, model, x)
    model.merge_adapter()
    assert_follows(fast, model, x)
    assert fast.compilations == 1


def test_a_lora_changes_its_layer_but_not_other_readers_of_the_weight():
    def forward(m, ids):
        return m.out(m.embed(ids)) + m.embed(ids) @ m.out.weight.T

    model = Function(forward, embed=nn.Embedding(7, 4), out=nn.Linear(4, 7))
    model.out.weight = model.embed.weight
    fast, ids = prunus.compile(model, codegen=False), torch.tensor([[1, 5, 6]])
    before = fast(ids)
    add_lora(model, "a", ["embed", "out"])
    assert not torch.allclose(assert_follows(fast, model, ids), before)
    assert fast.compilations == 1


def test_loras_with_a_bias_and_on_other_convolutions_are_folded():
    model = Function(
        lambda m, x: m.volume(m.line(x)[..., None, None]),
        line=nn.Conv1d(3, 4, 3, stride=2, padding=1),
        volume=nn.Conv3d(4, 2, (3, 1, 1)),
    )
    fast, x = prunus.compile(model, codegen=False), torch.randn(2, 3, 9)
    fast(x)
    add_lora(model, "a", ["line", "volume"], lora_bias=True)
    assert_follows(fast, model, x)
    assert fast.compilations == 1


def test_an_adapter_that_cannot_be_folded_compiles_again():
    model, x = Net(), images()
    fast = prunus.compile(model, codegen=False)
    fast(x)
    add_lora(model, "dora", ["hidden"], use_dora=True)
    assert_follows(fast, model, x)
    model.hidden.lora_A["dora"].weight.mul_(2)
    assert_follows(fast, model, x)
    assert fast.compilations == 2
    model.hidden.set_scale("dora", 0.3)
    assert_follows(fast, model, x)


def test_a_language_model_returns_its_cache_and_follows_a_lora():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=20, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    fast, ids = prunus.compile(model, codegen=False), torch.tensor([[1, 2, 3]])
    first = assert_follows(fast, model, input_ids=ids)
    assert first.past_key_values.get_seq_length() == 3 and fast.config is model.config
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True))
    assert not torch.allclose(assert_follows(fast, model, input_ids=ids).logits, first.logits)
    assert fast.compilations == 1
