"""trim_vocabulary, for each kind of tokenizer and of head."""

import copy
import json

import model_folders as folders
import pytest
import torch

import prunus
from prunus import PrunusError
from prunus.cli import main

OURS = ["a good film and never too long", "the film is warm"]
OTHERS = ["der gute Streifen ist viel zu lang", "ein warmer Tag, ein schlechter Abend"]
SPECIAL = ["[UNK]", "[PAD]", "[END]"]


def trained(kind):
    """The last token is special, so its id must change."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    core = Tokenizer(models.WordPiece() if kind == "WordPiece" else getattr(models, kind)())
    core.pre_tokenizer, core.decoder, options = {
        "WordPiece": (pre_tokenizers.Whitespace(), decoders.WordPiece(), {}),
        "BPE": (pre_tokenizers.ByteLevel(), decoders.ByteLevel(), {}),
        "Unigram": (pre_tokenizers.Metaspace(), decoders.Metaspace(), {"unk_token": "[UNK]"}),
    }[kind]
    trainer = getattr(trainers, kind.replace("BPE", "Bpe") + "Trainer")
    varied = [f"{word}{end} {word}" for word in " ".join(OURS + OTHERS).split() for end in "snt"]
    core.train_from_iterator(varied, trainer(special_tokens=SPECIAL[:2], **options))
    core.add_special_tokens(SPECIAL[2:])
    end = ("[END]", core.token_to_id("[END]"))
    core.post_processor = processors.TemplateProcessing("$A [END]", special_tokens=[end])
    names = dict(zip(("unk_token", "pad_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def model_for(name, tokenizer):
    end = tokenizer.eos_token_id
    ids = {"vocab_size": len(tokenizer) + 3, "eos_token_id": end, "bos_token_id": end}
    sizes = {} if name in folders.CONFIGS else folders.TEXT
    model = folders.transformer(name, **sizes | ids)
    for key, bias in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(bias)
    return model


def logits(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, **decoder).logits


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("WordPiece", "BertForMaskedLM"),
        ("BPE", "LlamaForCausalLM"),
        ("BPE", "Qwen3ForCausalLM"),
        ("Unigram", "T5ForConditionalGeneration"),
        ("Unigram", "XLMRobertaForMaskedLM"),
    ],
)
def test_results_stay_and_stock_transformers_loads_the_folder(tmp_path, kind, name):
    import transformers

    old = trained(kind)
    dense = model_for(name, old)
    model = copy.deepcopy(dense)
    new = prunus.trim_vocabulary(model, old, OURS)
    assert model.config.vocab_size == len(new) < len(old)
    assert model.config.eos_token_id == new.eos_token_id == len(new) - 1
    prunus.save(model, tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    columns = old.convert_tokens_to_ids(new.convert_ids_to_tokens(range(len(new))))
    for loaded in type(model).from_pretrained(tmp_path), prunus.load(tmp_path):
        assert not loaded.can_generate() or loaded.generation_config.eos_token_id == len(new) - 1
        for text in OURS:
            want = logits(dense, old, text)[..., columns]
            torch.testing.assert_close(logits(loaded, stock, text), want)
    for text in OTHERS:
        assert stock.decode(stock(text).input_ids) == old.decode(old(text).input_ids)


def test_an_unknown_word_stays_unknown():
    import transformers

    words = [*SPECIAL, "[CLS]", "[SEP]", "[MASK]", "a", "x", "ab", "##bc", "other"]
    old = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    model = folders.transformer("BertForSequenceClassification")
    new = prunus.trim_vocabulary(model, old, ["abc", "xbc"])
    assert new.tokenize("abc") == ["[UNK]"] and "other" not in new.get_vocab()


def test_a_model_whose_code_depends_on_an_id_is_left_as_it_was():
    old = trained("BPE")
    model = model_for("XLMRobertaForMaskedLM", old)
    model.roberta.embeddings.register_forward_hook(
        lambda _, args, kwargs, out: out * kwargs["input_ids"][..., None].cos(), with_kwargs=True
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PrunusError, match="other results"):
        prunus.trim_vocabulary(model, old, OURS)
    torch.testing.assert_close(model.state_dict(), before)
    assert model.config.vocab_size == len(old) + 3


def test_a_sentence_model_keeps_its_prompts_tokens(tmp_path):
    model = folders.sentence_model(tmp_path / "bert")
    want = model.encode(["a good film"])
    assert len(prunus.trim_vocabulary(model, model.tokenizer, ["a good film"])) == 8
    model.save(str(tmp_path / "small"))
    assert (type(model)(str(tmp_path / "small")).encode(["a good film"]) == want).all()


@pytest.mark.parametrize("more", [[], ["--ratio", "0.5", "--uniform"]])
def test_the_command_line(tmp_path, capsys, more):
    dense = folders.sentence_model(tmp_path / "bert")
    dense.save(str(tmp_path / "dense"))
    text, out = tmp_path / "a.txt", str(tmp_path / "out")
    text.write_text("a good film\n")
    options = "--vocabulary", str(text), "--data", str(text), "--out", out, "--json"
    with pytest.raises(SystemExit):
        main(["prune", str(tmp_path / "dense"), *options, *more])
    report, small = json.loads(capsys.readouterr().out), type(dense)(out)
    assert len(small.tokenizer) == 8
    assert report["params_before"] == dense[0].model.num_parameters()
    assert report["params_after"] == small[0].model.num_parameters()
    compare = ["compare", str(tmp_path / "dense"), out, "--seconds", "0"]
    for options, status in ([], 0), (["--data", str(text)], 1):
        with pytest.raises(SystemExit) as stop:
            main([*compare, *options])
        assert stop.value.code == status
    assert "different vocabularies" in capsys.readouterr().err


def test_a_processor_is_saved_beside_the_trimmed_tokenizer(tmp_path):
    import transformers

    folders.sentence_model(tmp_path / "bert")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "bert")
    model = transformers.AutoModel.from_pretrained(tmp_path / "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    trimmed = prunus.trim_vocabulary(model, tokenizer, ["a good film"])
    prunus.save(model, tmp_path / "small")
    assert (tmp_path / "small" / "preprocessor_config.json").exists()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "small")
    assert saved.get_vocab() == trimmed.get_vocab() and "dull" not in saved.get_vocab()


@pytest.mark.parametrize(
    ("model", "tokenizer", "texts", "message"),
    [
        (torch.nn.Linear(2, 2), None, OURS, "no text model"),
        (None, "BPE", OURS, "past the model's"),
        (None, None, [""], "empty"),
        (None, None, 3, "list of strings"),
    ],
)
def test_bad_input(model, tokenizer, texts, message):
    model = model or folders.transformer("BertForSequenceClassification")
    with pytest.raises(PrunusError, match=message):
        prunus.trim_vocabulary(
            model, trained(tokenizer) if tokenizer else folders.tokenizer(), texts
        )


def test_the_column_is_read_from_every_row_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("prunus.libraries.data.tables.MAX_ROWS", 2)
    dense = folders.sentence_model(tmp_path / "bert")
    dense.save(str(tmp_path / "dense"))
    table, out = tmp_path / "a.csv", str(tmp_path / "out")
    table.write_text("text,body\n" + "film,a\n" * 3 + "film,good\n")
    options = "--vocabulary", str(table), "--column", "body", "--out", out
    with pytest.raises(SystemExit):
        main(["prune", str(tmp_path / "dense"), *options])
    kept = type(dense)(out).tokenizer.get_vocab()
    assert "good" in kept and "film" not in kept
