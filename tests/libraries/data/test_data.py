"""--data: every form gives the same samples, or a message that names the cause."""

import json
import math

import model_folders as folders
import numpy as np
import pytest
import torch

import prunus
from prunus import PrunusError
from prunus.checkpoint.opening import open_model
from prunus.libraries.data import tables
from prunus.libraries.data.batches import read_data, sampled_text
from prunus.libraries.data.media import read_audio, read_image
from prunus.libraries.data.sources import DataSource, read_samples
from prunus.libraries.examples import make_example

TEXTS = ["a fine, warm film", "dull café"]
SAME_TABLE = {
    "clean.csv": 'text,label\n"a fine, warm film",1\ndull café,0\n',
    "excel.CSV": "\ufeffText;Label\r\na fine, warm film;1\r\n;\r\ndull café;0\r\n",
    "hint.csv": "sep=;\ntext;label\na fine, warm film;1\ndull café;0\n",
    "title.csv": 'Reviews, 2026\n\nid, TEXT ,label\n1, "a fine, warm film",1\n2,dull café,0\n',
    "joined.csv": 'text,label\n"a fine, warm film",1\ntext,label\ndull café,0\n',
    "total.csv": 'text,label\n"a fine, warm film",1\ndull café,0\n,\nGrand Total:,1\n',
    "tabs.tsv": "sentence\tlabel\na fine, warm film\t1\ndull café\t0",
    "rows.jsonl": '{"text": "a fine, warm film", "label": 1}\n\n{"text": null}\n'
    '{"label": 0, "text": "dull café"}\n',
    "array.json": json.dumps([{"text": t, "label": 1 - i} for i, t in enumerate(TEXTS)], indent=1),
}


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def batches_of(model_folder, path, **options):
    opened = open_model(str(model_folder))
    return read_data(opened, make_example(opened), DataSource(str(path), **options))


@pytest.mark.parametrize("name", SAME_TABLE)
def test_tables_as_people_save_them(tmp_path, name):
    samples = read_samples("text", DataSource(write(tmp_path / name, SAME_TABLE[name])))
    samples.label(None)
    assert samples.items == TEXTS
    assert [int(label) for label in samples.labels] == [1, 0]


@pytest.mark.parametrize(
    ("name", "text", "items"),
    [
        ("one.csv", 'text\nwarm, fine\n"too, long"\n', ["warm, fine", "too, long"]),
        ("open.tsv", 'text\tlabel\n"never\t0\nagain\t1\n', ['"never', "again"]),
        ("stray.csv", 'text,label\n"a" film,0\nwarm,1\n', ["a film", "warm"]),
        ("word.csv", "text,label\nTotal,1\nTotal,good\n", ["Total", "Total"]),
        ("lines.csv", 'text,label\n"two\nlines",0\n', ["two\nlines"]),
    ],
)
def test_commas_quotes_and_line_breaks_stay_text(tmp_path, name, text, items):
    assert read_samples("text", DataSource(write(tmp_path / name, text))).items == items


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("a.csv", "id,body\n1,fine\n", "txet", "no column 'txet'.*'id', 'body'"),
        ("a.csv", "id,body\n1,fine\n", None, "--column: 'id', 'body'"),
        ("a.csv", "text,label\nfine, warm,1\n", None, "Line 2 .* 3 fields"),
        ("a.csv", 'text,label\n"fine,1\nwarm,0\n', None, "never closes"),
        ("a.csv", "text,text\na,b\n", None, "more than one column"),
        ("a.csv", "text,label\n", None, "empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', None, "line 2"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', None, "on line 3"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": 7}\n', None, "other than text .* line 3"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', None, "line 2 is no JSON object"),
        ("a.jsonl", '{"messages": [{"role": null, "content": "a"}]}', None, "line 1"),
        ("a.json", '[{"text": "a"}, null]', None, "row 2 is no JSON object"),
        ("a.jsonl", "[" * 100_000, None, "not valid JSON"),
        ("a.jsonl", "", None, "empty"),
        ("a.parquet", "not parquet", None, "as Parquet"),
        ("a.txt", " \n\n", None, "empty"),
        ("a.txt", "café".encode("utf-16"), None, "UTF-8"),
        ("a.txt", "fine", "text", "no columns"),
        ("a.png", "fine", None, "takes text, and .* is image"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_files_name_the_cause(tmp_path, name, text, column, message):
    with pytest.raises(PrunusError, match=message):
        read_samples("text", DataSource(write(tmp_path / name, text), column))


def test_a_total_is_no_image_and_accents_match_in_either_form(tmp_path):
    folders.write_images(tmp_path)
    (tmp_path / "1.png").rename(tmp_path / "caf\xe9.png")
    write(tmp_path / "labels.csv", "file,label\n0.png,1\ncafe\u0301.png,1\nTotal,2\n")
    with pytest.warns(UserWarning, match="last row .* a total"):
        items = read_samples("image", DataSource(str(tmp_path))).items
    assert [read_image(item).getpixel((0, 0)) for item in items] == [(255, 0, 0), (0, 0, 255)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": " USER", "content": "a"}, {"role": "Assistant:", "content": "b"}]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    ],
)
def test_roles_get_the_names_that_templates_know(tmp_path, row):
    (chat,) = read_samples("text", DataSource(write(tmp_path / "a.jsonl", json.dumps(row)))).items
    assert chat == [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def test_a_turn_whose_content_is_null_is_empty(tmp_path):
    row = {"messages": [{"role": "assistant", "content": None, "tool_calls": []}]}
    (chat,) = read_samples("text", DataSource(write(tmp_path / "a.jsonl", json.dumps(row)))).items
    assert chat == [{"role": "assistant", "content": "", "tool_calls": []}]


def test_parquet_with_text_and_embedded_images(tmp_path):
    import datasets

    files = [str(file) for file in sorted(folders.write_images(tmp_path / "in").iterdir())]
    images = [{"bytes": (tmp_path / file).read_bytes(), "path": None} for file in files]
    table = datasets.Dataset.from_dict({"Body": TEXTS, "image": images, "label": [1, 0]})
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "rows.parquet")
    path = str((tmp_path / "rows.parquet").rename(tmp_path / "rows [1].parquet"))
    assert read_samples("text", DataSource(path, "body")).items == TEXTS
    samples = read_samples("image", DataSource(path))
    assert [read_image(item).getpixel((0, 0)) for item in samples.items] == [
        (255, 0, 0),
        (0, 0, 255),
    ]


def test_hub_data_sets_are_streamed_by_id_config_and_split(monkeypatch):
    import datasets

    asked = []

    def load_dataset(**options):
        asked.append(options)
        splits = {"train": ["other"], "test": TEXTS}
        return {
            split: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset()
            for split, texts in splits.items()
        }

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_samples("text", DataSource("someone/reviews:v1.0@test")).items == TEXTS
    assert asked == [{"streaming": True, "path": "someone/reviews", "name": "v1.0"}]
    with pytest.raises(PrunusError, match="It has: train, test"):
        read_samples("text", DataSource("someone/reviews@dev"))
    with pytest.raises(PrunusError, match="no file or folder"):
        read_samples("text", DataSource("mistyped.txt"))
    assert len(asked) == 2


def test_a_long_file_is_read_up_to_a_whole_line(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CHARACTERS", 12)
    write(tmp_path / "a.txt", "first\nnext\nand the last\n")
    assert tables.read_text(tmp_path / "a.txt") == "first\nnext"


def test_a_language_model_gets_windows_from_all_over_the_text(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "LlamaForCausalLM")
    path = write(tmp_path / "a.txt", "good " * 40 + "bad " * 40)
    (batch,) = batches_of(model, path, samples=2, length=8)
    assert batch.call.kwargs["input_ids"].tolist() == [[16] * 8, [17] * 8]


def test_conversations_go_through_the_chat_template(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "LlamaForCausalLM")
    chat = [{"role": "user", "content": "a film"}, {"role": "assistant", "content": "good"}]
    path = write(tmp_path / "a.jsonl", json.dumps({"messages": chat}))
    with pytest.raises(PrunusError, match="no chat template"):
        batches_of(model, path)
    folders.tokenizer(chat_template=folders.CHAT_TEMPLATE).save_pretrained(model)
    (batch,) = batches_of(model, path)
    assert batch.call.kwargs["input_ids"].tolist() == [[3, 5, 2, 16, 2]]


def test_a_chat_model_answers_bare_requests_itself(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "LlamaForCausalLM")
    folders.tokenizer(chat_template=folders.CHAT_TEMPLATE).save_pretrained(model)
    # The second is longer than the model's positions.
    chats = [[{"role": "user", "content": text}] for text in ("a film", "too long " * 40)]
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"messages": x}) for x in chats))
    first, again = (batches_of(model, path)[0].call.kwargs["input_ids"] for _ in range(2))
    assert first[0, :3].tolist() == [3, 5, 2] and torch.equal(first, again)
    assert set(first.flatten().tolist()) - {2, 3, 5, 10, 12}  # words that no request has


def test_a_language_model_without_data_writes_the_same_text_each_time(tmp_path):
    opened = open_model(str(folders.transformer_folder(tmp_path, "GPT2LMHeadModel")))
    options = DataSource(samples=3)
    first, again = (
        sampled_text(opened, options, lambda *_: None)[0].call.kwargs["input_ids"] for _ in range(2)
    )
    assert first.shape == (3, 32) and torch.equal(first, again)
    assert not torch.equal(first[0], first[1])


def test_an_encoder_gets_padded_rows_that_keep_their_labels(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "BertForSequenceClassification")
    (batch,) = batches_of(model, write(tmp_path / "a.csv", "text,label\na good film,1\nbad,0\n"))
    assert batch.call.kwargs["input_ids"].tolist() == [[17, 1, 1], [3, 16, 5]]
    assert batch.call.kwargs["attention_mask"].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert batch.labels == ["0", "1"]


def test_a_decoder_gets_the_models_own_answers(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "T5ForConditionalGeneration")
    (batch,) = batches_of(model, write(tmp_path / "a.txt", "a good film\n\nbad\n"))
    logits = batch.call(open_model(str(model)).model).logits
    answers = batch.call.kwargs["decoder_input_ids"]
    assert torch.equal(logits[:, 0].argmax(1), answers[:, 1])


def test_a_classifier_feeds_its_own_decoder(tmp_path):
    model = folders.transformer_folder(tmp_path / "model", "BartForSequenceClassification")
    (batch,) = batches_of(model, write(tmp_path / "a.txt", "a good film [END]\nbad [END]\n"))
    assert set(batch.call.kwargs) == {"input_ids", "attention_mask"}
    report = prunus.prune(prunus.load(model), ratio=0.5, data=[batch.call])
    assert report.params_after < report.params_before


def test_image_folders_skip_other_files_and_name_a_broken_image(tmp_path):
    model = folders.timm_folder(tmp_path / "model")
    images = folders.write_images(tmp_path / "images")
    write(images / "._0.png", "resource fork")
    write(images / "notes.txt", "not an image")
    (images / "1.png").rename(images / "1.PNG")
    with pytest.warns(UserWarning, match=r"Skipped 1 of 3 files .* 1 ending in \.txt"):
        (batch,) = batches_of(model, images)
    (pixels,) = batch.call.args
    assert pixels.mean((2, 3)).tolist() == [[1, -1, -1], [-1, -1, 1]]
    write(images / "2.jpg", "broken")
    with pytest.raises(PrunusError, match=r"2\.jpg as an image"):
        batches_of(model, images)


def test_audio_is_mixed_down_and_resampled(tmp_path):
    import soundfile

    tone = np.sin(2 * math.pi * 440 * np.arange(44_100) / 44_100) / 2
    soundfile.write(tmp_path / "long.flac", np.stack([tone, tone], 1), 44_100)
    soundfile.write(tmp_path / "short.wav", tone[:4000], 8000)
    clip = read_audio(tmp_path / "long.flac", 16_000)
    assert len(clip) == 16_000 and np.abs(np.fft.rfft(clip)).argmax() == 440
    model = folders.transformer_folder(tmp_path / "model", "Wav2Vec2ForSequenceClassification")
    (batch,) = batches_of(model, tmp_path)
    assert batch.call.kwargs["input_values"].shape == (2, 16_000)


def test_rows_without_text_are_counted(tmp_path):
    path = write(tmp_path / "a.jsonl", '"a"\n{"text": " "}\n{"body": "b"}\n')
    with pytest.warns(UserWarning, match="Skipped 2 of 3 rows .* nothing in 'text'"):
        assert read_samples("text", DataSource(path)).items == ["a"]


def test_a_link_to_the_folder_itself_adds_no_files(tmp_path):
    (folders.write_images(tmp_path) / "again").symlink_to(tmp_path)
    assert len(read_samples("image", DataSource(str(tmp_path))).items) == 2


RAMP = np.tile(np.arange(256), (4, 1))
INK = np.stack([0 * RAMP, 0 * RAMP, 0 * RAMP, 255 - RAMP], -1).astype("u1")
SAME_RAMP = {
    "16 bits.png": (RAMP * 257).astype("u2"),
    "16 bits.pgm": (RAMP * 257).astype("u2"),
    "12 bits.png": (RAMP * 4095 / 255).astype("u2"),
    "8 of 16 bits.png": RAMP.astype("u2"),
    "narrow.png": (RAMP + 30_000).astype("u2"),
    "32 bits.tif": (RAMP * 2**20).astype("i4"),
    "signed.tif": (RAMP * 8 - 1000).astype("i4"),
    "float.tif": (RAMP / 255).astype("f4"),
    "float with gaps.tif": np.where(RAMP, RAMP, np.nan).astype("f4"),
    "black ink.png": INK,
    "black ink, grey.png": INK[..., 2:],
    "white ink.png": 255 - INK,
}


@pytest.mark.parametrize("name", SAME_RAMP)
def test_deep_and_transparent_images_keep_their_picture(tmp_path, name):
    from PIL import Image

    Image.fromarray(SAME_RAMP[name]).save(tmp_path / name)
    assert np.abs(np.asarray(read_image(tmp_path / name)) - RAMP[..., None]).max() <= 1


@pytest.mark.parametrize(("header", "column"), [("Query;Passage", None), ("q;p", "q, p")])
def test_two_columns_make_pairs(tmp_path, header, column):
    model = folders.transformer_folder(tmp_path / "model", "BertForSequenceClassification")
    path = write(tmp_path / "a.csv", f"Title\n{header}\na film;good\n")
    (batch,) = batches_of(model, path, column=column)
    assert batch.call.kwargs["input_ids"].tolist() == [[3, 5, 16]]
