"""`generate` runs compiled, with a cache that grows, and gives the eager model's tokens."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiler_support import (
    add_lora,
    assert_close,
    assert_follows,
    llama,
    lora_layers,
    operators,
    strictly,
)

import prunus

transformers = pytest.importorskip("transformers")

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def prompt(batch, length):
    return torch.randint(3, 40, (batch, length))


def assert_generates(fast, model, *args, tokens=6, **options):
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(1)
    with strictly():
        got = fast.generate(*args, **options)
    torch.manual_seed(1)
    want = model.generate(*args, **options)
    assert torch.equal(got["sequences"], want["sequences"])
    assert_close(got["logits"], want["logits"])
    return got


def test_two_graphs_serve_every_prompt_and_length():
    model = llama()
    fast = prunus.compile(model)
    for length, tokens in (3, 4), (7, 50), (2, 3):
        assert_generates(fast, model, prompt(1, length), tokens=tokens)
    assert fast.compilations == 2


def test_a_decoding_step_is_kernels_and_views():
    model = llama(layers=3)
    fast = prunus.compile(model)
    assert_generates(fast, model, prompt(1, 3))
    if fast._engine._programs[0].blueprint.is_native:
        names = [name.split(".")[1] for name in operators(fast)]
        counts = {name: names.count(name) for name in ("normalize", "rotate", "append", "attend")}
        assert counts == {"normalize": 7, "rotate": 6, "append": 6, "attend": 3}
        assert names.count("expand") <= 1 and fast._engine._programs[0]._executor


def test_padding_sampling_beams_and_streamers():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    model, ids = llama(), prompt(3, 5)
    fast, mask = prunus.compile(model), torch.arange(5) >= torch.tensor([[0], [2], [4]])
    for options in {}, {"do_sample": True, "top_k": 5}, {"num_beams": 3}:
        assert_generates(fast, model, ids, attention_mask=mask.long(), **options)
    assert fast.compilations == 2
    streamer = Streamer()
    got = fast.generate(ids, attention_mask=mask.long(), max_new_tokens=3, streamer=streamer)
    assert torch.equal(torch.stack(streamer[1:-1], 1), got[:, 5:]) and streamer[-1] == "end"


def test_a_pruned_model_with_uneven_layers():
    model = llama(layers=3)
    attention, mlp = model.model.layers[1].self_attn, model.model.layers[2].mlp
    for layer, rows in (attention.q_proj, 16), (attention.k_proj, 8), (attention.v_proj, 8):
        layer.weight.data = layer.weight[:rows].clone()
    for layer in mlp.gate_proj, mlp.up_proj:
        layer.weight.data = layer.weight[:13].clone()
    for layer, columns in (attention.o_proj, 16), (mlp.down_proj, 13):
        layer.weight.data = layer.weight[:, :columns].clone()
    fast = prunus.compile(model)
    assert_generates(fast, model, prompt(2, 4))
    assert fast.compilations == 2


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=40, **TOKENS)
    return transformers.GPT2LMHeadModel(config), lambda size: prompt(2, size)


def sliding_window():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=40, num_hidden_layers=2, num_key_value_heads=1, sliding_window=9, **sizes
    )
    return transformers.MistralForCausalLM(config), lambda size: prompt(1, size)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), lambda size: prompt(2, size)


def whisper():
    sizes = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 10, "vocab_size": 40}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    config = transformers.WhisperConfig(
        decoder_start_token_id=1, begin_suppress_tokens=None, **sizes, **TOKENS
    )
    return transformers.WhisperForConditionalGeneration(config), lambda _: torch.randn(2, 4, 20)


@pytest.mark.parametrize(("make", "most"), [(gpt2, 2), (sliding_window, 5), (t5, 5), (whisper, 4)])
def test_other_families_stop_compiling(make, most):
    model, inputs = make()
    fast = prunus.compile(model.eval())
    for size in 4, 6:
        assert_generates(fast, model, inputs(size), tokens=12)
    count = fast.compilations
    assert_generates(fast, model, inputs(5), tokens=20)
    assert 0 < fast.compilations == count <= most


def test_a_cache_goes_back_and_forth_between_compiled_and_eager_and_may_fork():
    model = llama()
    fast, ids = prunus.compile(model), prompt(1, 9)
    want = model(ids).logits

    def step(runner, cache, start, end):
        result = runner(ids[:, start:end], past_key_values=cache)
        assert result.past_key_values is cache and cache.get_seq_length() == end
        assert_close(result.logits, want[:, start:end])

    cache = transformers.DynamicCache(config=model.config)
    with strictly():
        step(fast, cache, 0, 3)
        step(fast, cache, 3, 4)
        fork = transformers.DynamicCache(config=model.config)
        for ours, theirs in zip(fork.layers, cache.layers, strict=True):
            vars(ours).update(vars(theirs))
        step(fast, cache, 4, 5)
        fast(ids[:, :1], past_key_values=fork)  # must not overwrite the position after the fork
        step(model, cache, 5, 6)
        step(fast, cache, 6, 7)
        step(fast, cache, 7, 8)
        cache.crop(-2)
        step(fast, cache, 6, 9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model, ids = llama(), prompt(2, 9)
    want = model(ids).logits
    fast, cache = prunus.compile(model.to(dtype)), transformers.DynamicCache(config=model.config)
    with strictly():
        parts = [fast(part, past_key_values=cache).logits for part in ids.split([7, 1, 1], 1)]
    assert parts[0].dtype == dtype
    assert_close(torch.cat(parts, 1).float(), want, 5e-2)


def test_a_peft_model_generates_and_switches_its_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, ids = peft.get_peft_model(llama(), config).eval(), prompt(1, 4)
    fast = prunus.compile(model)
    adapted = assert_generates(fast, model, ids).logits[0]
    with fast.disable_adapter():
        assert not torch.allclose(assert_generates(fast, model, ids).logits[0], adapted)
    assert fast.compilations == 2


def test_four_threads_generate_with_a_weight_swap_between_rounds():
    model = llama()
    fast, prompts = prunus.compile(model), [prompt(1, 2 + index) for index in range(8)]

    def generate(runner, ids):
        options = {"return_dict_in_generate": True, "output_logits": True}
        return runner.generate(ids, min_new_tokens=5, max_new_tokens=5, **options).logits

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            model.load_state_dict(llama().state_dict())
            got = list(pool.map(generate, [fast] * len(prompts), prompts))
            assert_close(got, [generate(model, ids) for ids in prompts])
    assert fast.compilations == 2


def test_a_cache_that_is_written_in_place_runs_eagerly_and_says_so():
    model, ids = llama(layers=1), prompt(1, 3)
    options = {"max_new_tokens": 4, "cache_implementation": "static"}
    with warnings.catch_warnings(record=True, action="always") as said:
        got = prunus.compile(model).generate(ids, **options)
    assert torch.equal(got, model.generate(ids, **options))
    assert any("writes into an argument" in str(each.message) for each in said)


def test_a_forward_pass_and_generation_share_their_weights():
    model = llama()
    fast = prunus.compile(model)
    assert_follows(fast, model, prompt(1, 4))
    before = sum(each.nbytes for each in fast._engine._follower.store.values.values())
    assert_generates(fast, model, prompt(1, 4))
    assert sum(each.nbytes for each in fast._engine._follower.store.values.values()) < 1.05 * before


def test_random_edits_between_generations_of_any_shape_from_the_cache():
    pytest.importorskip("peft")
    model, chance = llama(layers=1), random.Random(0)
    fast = prunus.compile(model)

    def edit_a_weight():
        chance.choice(list(model.parameters())).data.mul_(-0.9)

    def load():
        state = {key: value.flip(0) for key, value in model.state_dict().items()}
        model.load_state_dict(state, assign=chance.random() < 0.5)

    def add_or_rescale_a_lora():
        if not lora_layers(model):
            add_lora(model, "a", ["k_proj", "down_proj"])
        for layer in lora_layers(model):
            layer.set_scale("a", chance.uniform(-1, 1))

    def start_again():
        nonlocal fast
        fast = prunus.compile(model)

    for _ in range(30):
        chance.choice([edit_a_weight, load, add_or_rescale_a_lora, start_again])()
        ids = prompt(chance.randint(2, 4), chance.randint(2, 9))
        assert_generates(fast, model, ids, tokens=chance.randint(2, 5))
        assert fast.compilations == 2
