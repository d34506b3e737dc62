import json
from pathlib import Path

import pytest
import torch

import llmmem
from samples import (
    BERT,
    GPT2,
    LLAMA,
    SMALL_GPT2,
    T5,
    VIT,
    WHISPER,
    decoder,
    expected_rows,
    needs_shared,
    on_hub,
    shared_model,
)

REMOTE_CODE = """
from pathlib import Path
import torch, transformers

Path({marker!r}).touch()

class TinyConfig(transformers.PretrainedConfig):
    model_type = "tiny_remote"

class TinyModel(transformers.PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(10, config.width)
        self.post_init()

    def forward(self, input_ids):
        return self.table(input_ids)
"""


@needs_shared
@pytest.mark.parametrize("row", expected_rows(), ids=lambda row: row["model"])
def test_real_configs_have_their_published_parameters(cli, row):
    outcome = cli("summary", shared_model(row["model"]), "--json")
    if not row["parameters"]:
        assert outcome.is_refused("--trust_remote_code")
        return
    document = outcome.json
    config = json.loads(Path(shared_model(row["model"]), "config.json").read_text())
    assert (document["parameters"], document["failure"]) == (int(row["parameters"]), None)
    assert document["layers"][0]["output_shape"][:2] == [1, document["settings"]["sequence_length"]]
    assert ("pixel_values" in document["input_shapes"]) == ("vision_config" in config)


@needs_shared
@pytest.mark.parametrize(
    ("name", "billions"),
    [("mistralai--Mixtral-8x7B-v0.1", 12.9), ("deepseek-ai--DeepSeek-V3", 37), ("google--gemma-4-26B-A4B", 4.4)],
)
def test_active_parameters_match_the_model_cards(name, billions):
    assert llmmem.summary(shared_model(name), sequence_length=8).active_parameters / 1e9 == pytest.approx(
        billions, rel=0.02
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("openai-community/gpt2", 124_439_808),
        ("openai/whisper-tiny", 37_760_640),
        ("timm/resnet50.a1_in1k", 25_557_032),
    ],
)
def test_models_by_id_and_by_page(name, parameters):
    for reference in (on_hub(name), f"https://huggingface.co/{name}/tree/main"):
        summary = llmmem.summary(reference)
        assert (summary.parameters, summary.failure) == (parameters, None)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (BERT, [2, 16, 1024]),
        (BERT | {"architectures": ["BertForMultipleChoice"]}, [2, 2]),
        (T5, [2, 16, 1024]),
        (T5 | {"architectures": ["T5ForSequenceClassification"]}, [2, 2]),
        (VIT, [2, 2]),
        (WHISPER, [2, 16, 1024]),
        (decoder("wav2vec2", "Wav2Vec2ForCTC"), [2, 499, 1024]),
        (decoder("longformer", "LongformerForMaskedLM", attention_window=8), [2, 16, 1024]),
        (
            {
                "model_type": "clip",
                "architectures": ["CLIPModel"],
                "text_config": {"num_hidden_layers": 1},
                "vision_config": {"num_hidden_layers": 1},
            },
            [2, 2],
        ),
    ],
)
def test_each_kind_of_model_gets_valid_inputs(saved, config, shape):
    summary = llmmem.summary(saved(config), batch_size=2, sequence_length=16)
    assert (summary.failure, summary.layers[0].output_shape) == (None, shape)


LINEAR_ATTENTION = decoder("qwen3_5_text", "Qwen3_5ForCausalLM", layer_types=["linear_attention", "full_attention"])


@pytest.mark.parametrize("config", [LLAMA, SMALL_GPT2, T5, LINEAR_ATTENTION])
def test_multiply_adds_equal_torchs_counter_on_a_live_model(config):
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    settings = transformers.AutoConfig.for_model(**config, attn_implementation="eager")
    model = getattr(transformers, config["architectures"][0])(settings)
    tokens = torch.ones(1, 128, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens)
    assert 2 * llmmem.summary(model, sequence_length=128).mult_adds == counter.get_total_flops()


def test_a_config_that_says_untied_is_untied(saved):
    tied, untied = (llmmem.summary(saved(T5 | {"tie_word_embeddings": tie})).parameters for tie in (True, False))
    assert untied - tied == 1024 * 128


def test_a_class_that_is_gone_is_replaced_and_said_to_be(saved):
    summary = llmmem.summary(saved(T5 | {"architectures": ["T5WithLMHeadModel"]}))
    assert summary.layers[0].type == "T5ForConditionalGeneration"
    assert "T5WithLMHeadModel" in " ".join(summary.assumptions)


def test_an_unknown_type_that_names_a_built_in_class_needs_no_code(saved):
    config = LLAMA | {"model_type": "new_llama", "auto_map": {"AutoConfig": "absent.Config"}}
    assert llmmem.summary(saved(config)).layers[0].type == "LlamaForCausalLM"


def test_set_overrides_a_field_by_any_of_its_names(cli, saved):
    block = 12 * 768**2 + 13 * 768
    assert (
        cli("summary", saved(GPT2), "--set", "num_hidden_layers=2", "--json").json["parameters"]
        == 124_439_808 - 10 * block
    )
    assert cli("summary", saved(GPT2), "--set", "n_layers=2").is_refused("Did you mean n_layer")


def test_an_adapter_resolves_to_its_base(cli, saved):
    adapter = saved({"peft_type": "LORA", "base_model_name_or_path": saved(GPT2)}, "adapter", "adapter_config.json")
    assert cli("summary", adapter, "--json").json["parameters"] == 124_439_808
    orphan = saved({"peft_type": "LORA", "base_model_name_or_path": "/gone/model"}, "orphan", "adapter_config.json")
    assert cli("summary", orphan).is_refused("is an adapter for /gone/model")


@pytest.fixture
def remote(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "tiny.TinyConfig", "AutoModel": "tiny.TinyModel"}
    folder = saved({"model_type": "tiny_remote", "architectures": ["TinyModel"], "auto_map": classes, "width": 4})
    Path(folder, "tiny.py").write_text(REMOTE_CODE.format(marker=str(tmp_path / "ran")))
    return folder


def test_remote_code_runs_only_when_trusted(cli, remote, tmp_path):
    assert cli("summary", remote).is_refused("--trust_remote_code")
    assert not (tmp_path / "ran").exists()
    document = cli("summary", remote, "--trust_remote_code", "--json").json
    assert (document["parameters"], document["layers"][0]["output_shape"]) == (40, [1, 2048, 4])


def test_untrusted_code_falls_back_to_the_checkpoint_and_says_so(cli, remote, tmp_path):
    from safetensors.torch import save_file

    save_file({"table.weight": torch.zeros(10, 4)}, f"{remote}/model.safetensors")
    document = cli("summary", remote, "--json").json
    assert (document["library"], document["weights_bytes"]) == ("checkpoint", 160)
    assert "--trust_remote_code" in " ".join(document["assumptions"])
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_name_a_kernel_to_fetch(saved, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert llmmem.summary(saved(LLAMA | {"_attn_implementation": "someone/kernel"})).failure is None


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "llama9"}, [], "pip install -U transformers"),
        ({"model_type": "\x1b[31m[bold]"}, [], "\\x1b[31m[bold]"),
        ({"learning_rate": 1}, [], "is not a model's config"),
        (LLAMA | {"hidden_size": "wide"}, [], "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, [], "at most 10,000"),
        (GPT2, ["--sequence_length", "1025"], "learned positions for 1 to 1024"),
        (decoder("roberta", "RobertaModel", max_position_embeddings=514), ["--sequence_length", "513"], "1 to 512"),
    ],
)
def test_bad_configs_get_one_message(cli, saved, config, flags, message):
    assert cli("summary", saved(config), *flags).is_refused(message)


def test_a_folder_with_no_config_says_so(cli, tmp_path):
    assert cli("summary", tmp_path).is_refused("has no config.json")
