"""A fixed sample of `benchmarks/coverage.py`, and one small model for each kind of input that needs a rule."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

import llmmem
from samples import SHARED, decoder, needs_shared

with mock.patch.object(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")]):
    sets = importlib.import_module("coverage_sets")

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TINY | {"num_key_value_heads": 2}
SAMPLE = {
    "torchvision": ["squeezenet1_1", "r3d_18"],
    "timm": ["mambaout", "convmixer"],
    "causal": ["gpt2", "rwkv"],
    "other": ["distilbert", "longt5", "yolos", "hubert"],
    "configs": ["Qwen--Qwen2.5-0.5B"],
}


def sampled(name):
    cases = sets.cases_of(name, SHARED)
    return [next(case for case in cases if case.name.startswith(start)) for start in SAMPLE[name]]


def assert_runs(case, folder):
    results = dict(case.results(folder))
    assert {job: result.failure for job, result in results.items()} == dict.fromkeys(["summary", "train", "infer"])
    weights = results["summary"].weights_bytes
    assert weights < results["infer"].peak_allocated_bytes
    assert 2 * weights < results["train"].peak_allocated_bytes
    return results


@pytest.mark.parametrize(
    "name", ["torchvision", "timm", "causal", "other", pytest.param("configs", marks=needs_shared)]
)
def test_a_sample_of_each_set(name, tmp_path):
    for case in sampled(name):
        assert_runs(case, tmp_path)


def test_the_sets_are_as_large_as_the_manual_says():
    other, causal = ({case.name for case in sets.cases_of(name)} for name in ("other", "causal"))
    assert (len(other), other & causal) == (100, set())


KINDS = [
    # The language model alone, out of a config for the whole.
    ("qwen3_5", "Qwen3_5ForCausalLM", {"text_config": TEXT | {"num_hidden_layers": 4}}, {}),
    # An expert's name is made by formatting a tensor.
    (
        "switch_transformers",
        "SwitchTransformersForConditionalGeneration",
        {"num_layers": 2, "num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        {},
    ),
    # A mask is filled from a scalar on the host.
    ("sew-d", "SEWDForCTC", {"num_hidden_layers": 1}, {"input_values": [2, 160_000]}),
    # Frames come stacked, and the loss needs their mask.
    (
        "granite_speech5_ctc",
        "GraniteSpeech5ForCTC",
        {"encoder_config": {"num_hidden_layers": 2}},
        {"input_features": [2, 1000, 320]},
    ),
    # A row for each codebook.
    ("musicgen", "MusicgenForCausalLM", {"decoder": TINY | {"max_position_embeddings": 64}}, {"input_ids": [8, 64]}),
    # A Q-Former, and a language model that does the generating.
    (
        "instructblip",
        "InstructBlipForConditionalGeneration",
        {"vision_config": TINY, "qformer_config": TINY, "text_config": decoder("llama", ""), "image_token_index": 4},
        {"qformer_input_ids": [2, 32], "pixel_values": [2, 3, 224, 224]},
    ),
    # 768 pixels a side: in patches of 16, or pooled beforehand into patches of 48.
    (
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": TEXT},
        {"pixel_values": [2, 48 * 48, 3 * 16 * 16]},
    ),
    (
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": TEXT, "vision_config": {}},
        {"pixel_values": [2, 16 * 16, 3 * 48 * 48]},
    ),
]


@pytest.mark.parametrize(("model_type", "architecture", "fields", "shapes"), KINDS, ids=[kind[0] for kind in KINDS])
def test_each_kind_of_input(model_type, architecture, fields, shapes, tmp_path):
    summary = assert_runs(sets.Case("other", model_type, architecture, fields=fields), tmp_path)["summary"]
    assert {name: summary.input_shapes.get(name) for name in shapes} == shapes


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("gemma4", {}, "has no vision_config"),
        ("qwen3_vl", {"vision_config": {"depth": 1, "out_hidden_size": 96}}, "features 96 wide and tokens 64"),
    ],
)
def test_a_model_that_can_take_no_image_says_why(saved, model_type, fields, reason):
    summary = llmmem.summary(saved({"model_type": model_type, "text_config": TEXT | {"head_dim": 128}, **fields}))
    assert (summary.failure, "pixel_values" in summary.input_shapes) == (None, False)
    assert reason in " ".join(summary.assumptions)
