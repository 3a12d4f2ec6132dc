"""Every report with data says what was lost, on data that nothing was fitted to."""

import copy
import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from calibration_support import batches, error, mlp, pruned, same_state
from corpus import CASES
from scipy.stats import spearmanr
from torch import nn

import prunus
from prunus.calibration.baseline import Baseline, Seen
from prunus.calibration.quality import Quality
from prunus.calibration.tally import Tally

HELD = 4  # of eight batches


def classifier():
    model = mlp(6, 32, 10)
    with torch.no_grad():
        model[2].weight *= 15
    return model


def tokens(count=8):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 60, (count, 4, 12), generator=generator)
    mask = (torch.arange(12) < torch.tensor([[12], [5], [8], [12]])).long()
    return [{"input_ids": each, "attention_mask": mask} for each in ids]


def test_a_classifier_gets_top_1_agreement():
    dense, data = classifier(), batches(64, 6, count=8)
    model, report = pruned(dense, data, ratio=0.5)
    same = model(data[HELD]).argmax(1) == dense(data[HELD]).argmax(1)
    quality = json.loads(json.dumps(report.to_dict()))["quality"]
    assert (quality["measure"], quality["samples"]) == ("top-1 agreement", 64)
    assert quality["after"] == pytest.approx(float(same.float().mean())) and quality["after"] < 1
    assert "top-1 agreement" in str(report) and not quality["ruined"]


@pytest.mark.parametrize("form", [dict, lambda batch: lambda model: model(**batch)])
def test_a_language_model_gets_perplexity_without_its_padding(form):
    dense, data = CASES["transformers/llama"]().model.eval(), tokens()
    model, report = pruned(dense, [form(batch) for batch in data], ratio=0.5)
    held = data[HELD]
    labels = held["input_ids"].masked_fill(held["attention_mask"] == 0, -100)
    before, after = (math.exp(each(**held, labels=labels).loss.item()) for each in (dense, model))
    assert report.quality.measure == "perplexity"
    assert (report.quality.before, report.quality.after) == pytest.approx((before, after), rel=1e-4)


def test_a_model_that_sees_later_tokens_has_no_perplexity():
    import transformers

    config = transformers.BertConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4
    )
    _, report = pruned(transformers.BertForMaskedLM(config), tokens(), ratio=0.5, kinds="heads")
    assert report.quality.measure == "top-1 agreement"


def test_embeddings_get_the_rank_correlation_of_their_similarities():
    dense, data = mlp(12, 64, 48), batches(16, 12, count=8)
    model, report = pruned(dense, data, ratio=0.7)
    apart = [F.pdist(F.normalize(each(data[HELD]))).detach() for each in (dense, model)]
    assert report.quality.measure == "rank correlation"
    assert report.quality.after == pytest.approx(spearmanr(*apart)[0], abs=1e-3)


def test_other_models_get_the_relative_error():
    dense, data = mlp(6, 16, 3), batches(16, 6, count=8)
    model, report = pruned(dense, data, ratio=0.5)
    assert report.quality.measure == "relative error"
    assert report.quality.after == pytest.approx(error(model, dense, data[HELD]), rel=1e-4)


def test_a_ruined_model_is_called_so_with_advice():
    _, report = pruned(classifier(), batches(64, 6, count=8), ratio=0.97, refit=False)
    assert report.quality.ruined and "RUINED" in str(report)
    assert "Try a lighter cut" in report.notes[-1]


@pytest.mark.parametrize(("count", "held", "rows"), [(8, HELD, slice(None)), (2, 1, slice(12, 16))])
def test_what_is_held_out_is_not_fitted(count, held, rows):
    dense, data = mlp(6, 16, 3), batches(16, 6, count=count)
    other = copy.deepcopy(data)
    other[held][rows] *= 3
    first, second = (pruned(dense, each, ratio=0.5) for each in (data, other))
    assert same_state(first[0], second[0]) and first[1].quality != second[1].quality
    assert first[1].quality.samples == 2 * count


def test_a_single_batch_that_must_stay_whole_is_measured_and_called_so():
    dense = nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (16, 6)), mlp(6, 16, 3))
    _, report = pruned(dense, batches(16, 6, count=1), ratio=0.5)
    assert not report.quality.held_out and report.quality.samples == 16


def test_nan_in_the_held_out_batch_is_refused():
    model, data = mlp(6, 16, 3), batches(16, 6, count=8)
    data[HELD][0] = torch.nan
    with pytest.raises(prunus.PrunusError, match="NaN"):
        prunus.prune(model, data[0], ratio=0.5, data=data)
    assert same_state(model, mlp(6, 16, 3))


def test_two_steps_keep_perplexity_from_first_to_last():
    model, data = CASES["transformers/llama"]().model, tokens()
    first = prunus.prune(model, data[0], ratio=0.5, data=data)
    second = prunus.drop_blocks(model, data[0], names="model.layers.1.mlp", data=data)
    both = first.then(second).quality
    assert (both.before, both.after) == (first.quality.before, second.quality.after)


def test_a_nearer_model_with_a_higher_perplexity_is_worse():
    cut = Quality("perplexity", 66, 94, 4, False, 0.6, distance=0.38)
    assert not replace(cut, after=98, distance=0.37).is_no_worse_than(cut)
    assert replace(cut, after=90, distance=0.37).is_no_worse_than(cut)
    assert not replace(cut, after=90, distance=0.39).is_no_worse_than(cut)


def test_a_model_agrees_with_itself_where_its_top_scores_are_tied():
    logits = {"logits": torch.randint(3, (64, 500)).float()}
    baseline = Baseline(Seen(logits), frozenset(["logits"]))
    tally = Tally()
    tally.add_answers(logits["logits"], baseline.answers["logits"], [])
    assert tally.top1() == 1


def test_a_held_out_piece_may_be_one_value():
    _, report = pruned(mlp(1, 16, 2), [torch.randn(8, 1)], ratio=0.5)
    assert report.quality.held_out


def test_an_overflow_is_the_largest_error_and_padding_is_none():
    dense, mask = torch.ones(2, 3, 4, 5), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()
    ours, tally = dense.clone(), Tally()
    ours[0, 2] = 9
    ours[1, 0, 0, 0] = dense[1, 0, 0, 0] = -torch.inf
    tally.add_error(ours, dense, [mask])
    assert tally.relative_error() == 0
    ours[1, 1, 0, 0] = torch.inf
    tally.add_error(ours, dense, [mask])
    assert tally.relative_error() == 1e300
