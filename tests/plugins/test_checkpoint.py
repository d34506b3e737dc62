"""The checkpoint loader, on files written by the safetensors and gguf packages."""

import json
import struct
import subprocess
import sys
import threading
from contextlib import suppress

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from fake_hub import Padded, hub  # noqa: F401
from llmmem import InputError, ModelSettings, Settings, Source, summary
from llmmem.sources import open_source
from llmmem_loaders.checkpoint.loader import CheckpointLoader

# ruff: noqa: F811

quickly = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def load(text):
    source = text if isinstance(text, Source) else open_source(str(text), ModelSettings())
    assert CheckpointLoader().claims(source)
    return CheckpointLoader().load(source, Settings("summary", [], {}))


def by_name(model):
    return {weight.name: weight for weight in model.weights}


def parameters(model):
    return sum(weight.count for weight in model.weights if not weight.is_buffer)


def assumed(model):
    return " ".join(model.assumptions)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


class InMemory(Source):
    is_local = True

    def __init__(self, name, data):
        super().__init__(name)
        self.file, self.data = name, data

    def files(self):
        return [self.file]

    def read(self, name, limit):
        return None

    def read_range(self, name, start, length):
        return self.data[start : min(start + length, len(self.data))], len(self.data)


def load_safetensors(data):
    return load(InMemory("model.safetensors", data))


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def framed(header, data_bytes=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


def by_hand(tensors):
    """Write dtypes that numpy lacks, given name to (dtype, shape, bytes)."""
    header, end = {}, 0
    for name, (dtype, shape, size) in tensors.items():
        header[name], end = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}, end + size
    return framed(header, end)


def sharded(count=2, stem="model", index="model.safetensors.index.json", dtype="float32"):
    """A checkpoint with 24 parameters in each shard."""
    names = {f"layers.{n}.weight": f"{stem}-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)}
    files = {file: save({tensor: zeros(4, 6, dtype=dtype)}) for tensor, file in names.items()}
    return files | ({index: {"weight_map": names}} if index else {})


def single(count):
    return save({"w": zeros(count)})


# safetensors


def test_shapes_dtypes_and_bytes_match_the_arrays():
    kinds = ["float64", "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "uint32", "bool"]
    arrays = {kind: zeros(3, 5, dtype=kind) for kind in kinds} | {"scalar": zeros(), "empty.weight": zeros(4, 0)}
    model = load_safetensors(save(arrays, metadata={"format": "pt"}))
    found = {name: (weight.shape, weight.dtype, weight.parts) for name, weight in by_name(model).items()}
    assert found == {name: (array.shape, array.dtype.name, (array.nbytes,)) for name, array in arrays.items()}
    assert model.metadata == {"format": "pt"}
    assert not model.has_module


def test_sub_byte_and_unknown_dtypes():
    tensors = {"a": ("BF16", [8], 16), "b": ("F4", [8], 4), "c": ("F6_E2M3", [8], 6), "d": ("NEW3", [8], 3)}
    found = [(weight.dtype, weight.count, weight.bytes) for weight in load_safetensors(by_hand(tensors)).weights]
    assert found == [("bfloat16", 8, 16), ("float4_e2m1fn_x2", 8, 4), ("F6_E2M3", 8, 6), ("NEW3", 8, 3)]


def test_roles_and_buffers():
    expected = {
        "model.embed_tokens.weight": ("embedding", (8, 4)),
        "embeddings.position_embeddings.weight": ("embedding", (8, 4)),
        "lm_head.weight": ("head", (8, 4)),
        "layers.0.q_proj.weight": ("linear", (4, 4)),
        "layers.0.output.weight": ("linear", (4, 4)),
        "layers.0.mlp.experts.down_proj": ("experts", (2, 4, 4)),
        "layers.0.attn.bias": ("other", (4,)),
        "patch_embed.proj.weight": ("other", (4, 3, 2, 2)),
        "mask_token": ("other", (1, 1, 4)),
        "h.0.attn.bias": ("buffer", (1, 1, 4, 4)),
        "h.0.attn.masked_bias": ("buffer", ()),
        "bn1.running_var": ("buffer", (4,)),
        "rotary_emb.inv_freq": ("buffer", (4,)),
    }
    model = load_safetensors(save({name: zeros(*shape) for name, (_, shape) in expected.items()}))
    assert {w.name: ("buffer" if w.is_buffer else w.role, w.shape) for w in model.weights} == expected
    assert all(weight.trainable != weight.is_buffer for weight in model.weights)
    assert "guessed from names and shapes" in assumed(model)


def test_settings_that_cannot_apply_are_reported():
    model = CheckpointLoader().load(
        InMemory("m.safetensors", single(5)), Settings("summary", [ModelSettings], {"precision": "fp32"})
    )
    assert model.weights[0].bytes == 10
    assert "--precision and --set have no effect" in assumed(model)


def test_a_tensor_with_no_name(tmp_path):
    assert summary(write(tmp_path, {"model.safetensors": save({"": zeros(5)})})).parameters == 5


def test_layers_come_in_numerical_order():
    model = load_safetensors(save({f"h.{number}.w": zeros(1) for number in range(12)}))
    assert list(by_name(model)) == [f"h.{number}.w" for number in range(12)]


def test_the_real_gpt2_header():
    try:
        model = load("openai-community/gpt2")
    except InputError as error:
        if not any(words in str(error) for words in ("Cannot reach", "timed out", "offline", "rate limit", "refuses")):
            raise
        pytest.skip(f"the Hub cannot be used: {error}")
    assert parameters(model) == 124_439_808
    assert sum(weight.count for weight in model.weights if weight.is_buffer) == 12 * 1024 * 1024
    widen = by_name(model)["h.0.mlp.c_fc.weight"]
    assert (widen.role, widen.inputs, widen.outputs) == ("linear", 768, 3072)


INT32 = {"dtype": "int32"}
UINT8 = {"dtype": "uint8"}
FLOAT32 = {"dtype": "float32"}
# Each library's tensors for a layer with 64 inputs and 32 outputs.
PACKED = {
    "gptq 4-bit": {"qweight": zeros(8, 32, **INT32), "qzeros": zeros(2, 4, **INT32), "scales": zeros(2, 32)},
    "gptq 3-bit": {
        "qweight": zeros(6, 32, **INT32),
        "qzeros": zeros(2, 3, **INT32),
        "scales": zeros(2, 32),
        "g_idx": zeros(64, **INT32),
    },
    "awq": {"qweight": zeros(64, 4, **INT32), "qzeros": zeros(2, 4, **INT32), "scales": zeros(2, 32)},
    "int8": {"weight": zeros(32, 64, dtype="int8"), "SCB": zeros(32, **FLOAT32), "weight_format": zeros(**UINT8)},
    "nvfp4": {"weight": zeros(32, 32, **UINT8), "weight_scale": zeros(32, 4, **UINT8), "weight_scale_2": zeros()},
    "mxfp4": {"weight_blocks": zeros(32, 2, 16, **UINT8), "weight_scales": zeros(32, 2, **UINT8)},
    "nf4": {
        "weight": zeros(1024, 1, **UINT8),
        "weight.absmax": zeros(32, **FLOAT32),
        "weight.quant_map": zeros(16, **FLOAT32),
        "weight.quant_state.bitsandbytes__nf4": zeros(79, **UINT8),
    },
}


@pytest.mark.parametrize("kind", PACKED)
def test_packed_weights_count_their_values(kind):
    arrays = {f"up.{name}": array for name, array in PACKED[kind].items()}
    weights = by_name(load_safetensors(save(arrays | {"up.bias": zeros(32)})))
    assert set(weights) == {"up.weight", "up.bias"}
    weight = weights["up.weight"]
    assert weight.shape == ((1, 32 * 64) if kind == "nf4" else (32, 64))
    assert (weight.format, weight.dtype, weight.role, weight.trainable) == (kind.split()[0], "float16", "linear", False)
    assert sorted(weight.parts) == sorted(array.nbytes for array in arrays.values())


def test_fp8_scales_are_not_parameters():
    tensors = {"up.weight": ("F8_E4M3", [256, 128], 32768), "up.weight_scale_inv": ("F32", [2, 1], 8)}
    weight = by_name(load_safetensors(by_hand(tensors | {"norm.weight": ("BF16", [128], 256)})))["up.weight"]
    assert (weight.format, weight.dtype, weight.shape, weight.parts) == ("fp8", "bfloat16", (256, 128), (32768, 8))


def test_an_unknown_packing_is_admitted():
    model = load_safetensors(save({"up.weight": zeros(32, 8, dtype="uint32"), "up.scales": zeros(32, 1)}))
    assert sum(weight.bytes for weight in model.weights) == 32 * 8 * 4 + 32 * 2
    assert "stored elements" in assumed(model)


FP16_VARIANT = sharded(stem="model.fp16", index="model.safetensors.index.fp16.json", dtype="float16")
FOLDERS = {
    "sharded": (sharded(), 2 * 24 * 4),
    "no index": (sharded(index=None), 2 * 24 * 4),
    "consolidated copy": (sharded() | {"consolidated.safetensors": single(48)}, 2 * 24 * 4),
    "copy in a folder": (sharded() | {"original/model.safetensors": single(48)}, 2 * 24 * 4),
    "stale shards": (sharded(3, index=None) | sharded(), 2 * 24 * 4),
    "sharded variant": (sharded() | FP16_VARIANT, 2 * 24 * 4),
    "only the variant": (FP16_VARIANT, 2 * 24 * 2),
    "single variant": ({"model.safetensors": single(5), "model.fp16.safetensors": single(7)}, 10),
    "gguf copy": ({"model.safetensors": single(5), "model.gguf": b""}, 10),
    "macOS litter": ({"mine.safetensors": single(5), "._mine.safetensors": b"junk"}, 10),
    "index beside its single file": (
        {
            "model.safetensors": single(5),
            "extra.safetensors": save({"x": zeros(3)}),
            "model.safetensors.index.json": {"weight_map": {"w": "model.safetensors", "x": "extra.safetensors"}},
        },
        16,
    ),
    "tensor in two shards": ({f"model-{n}-of-2.safetensors": single(5) for n in (1, 2)}, 10),
    "counted from zero": ({f"model-{n}-of-2.safetensors": save({f"w{n}": zeros(5)}) for n in (0, 1, 2)}, 30),
    "pipeline": (
        {
            "model_index.json": {},
            "everything.safetensors": single(12),
            "unet/diffusion_pytorch_model.safetensors": single(5),
            "unet/diffusion_pytorch_model.fp16.safetensors": single(5),
            "text_encoder/model.safetensors": single(7),
        },
        24,
    ),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_counts_one_copy(tmp_path, case):
    files, stored = FOLDERS[case]
    assert sum(weight.bytes for weight in load(write(tmp_path, files)).weights) == stored


def test_naming_an_index_or_a_shard(tmp_path):
    write(tmp_path, sharded() | {"consolidated.safetensors": single(48)})
    assert "not consolidated.safetensors" in assumed(load(tmp_path))
    assert parameters(load(tmp_path / "model.safetensors.index.json")) == 48
    shard = load(tmp_path / "model-00002-of-00002.safetensors")
    assert parameters(shard) == 24
    assert "is one shard" in assumed(shard)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.safetensors": single(1), "b.safetensors": single(1)}, "several checkpoints: a.safetensors, b.safetensors"),
        ({f"step-{n}/model.safetensors": single(1) for n in (1, 2)}, "several checkpoints: step-1/"),
        ({"model-00001-of-00002.safetensors": single(1)}, "Cannot read .*model-00002-of-00002"),
        ({"model.safetensors.index.json": {"weight_map": {"w": "gone.safetensors"}}}, "Cannot read .*gone"),
        ({"model.safetensors.index.json": {"weight_map": {"w": "../model.safetensors"}}}, "needs a weight_map"),
        ({"model.safetensors.index.json": {"weight_map": {"w": []}}}, "needs a weight_map"),
        ({"model.safetensors.index.json": {}}, "needs a weight_map"),
    ],
)
def test_folders_that_do_not_give_one_model(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        load(write(tmp_path, files))


def test_other_sources_are_not_claimed(tmp_path):
    write(tmp_path, {"config.json": {}, "pytorch_model.bin": b""})
    assert not CheckpointLoader().claims(open_source(str(tmp_path), ModelSettings()))
    write(tmp_path, {"model.safetensors": single(1)})
    assert not CheckpointLoader().claims(open_source(str(tmp_path / "config.json"), ModelSettings()))


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
STAND_INS = [
    (b"", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
    (b"<!DOCTYPE html><html></html>", "web page"),
]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        *STAND_INS,
        (b"PK\x03\x04" + bytes(40), "pickle"),
        (b"GGUF" + bytes(40), "rename it"),
        (Padded(struct.pack("<Q", 2**40) + b"{", 2**41), "over the limit"),
        (framed(b"{nope}"), "not JSON"),
        (framed(b'{"a":' * 100_000), "not JSON"),
        (framed(b" []"), "not a JSON object"),
        (framed({}), "no tensors"),
        (framed({"w": 1}), "lacks a dtype"),
        (framed({"w": ENTRY | {"shape": [-2]}}, 8), "impossible shape"),
        (framed({"w": ENTRY | {"shape": [3]}}, 8), "does not match"),
        (framed({"w": ENTRY | {"data_offsets": [8, 0]}}, 8), "does not match"),
        (framed({"w": ENTRY, "v": ENTRY}, 8), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_safetensors(data, words):
    with pytest.raises(InputError, match=f"^model.safetensors .*{words}"):
        load_safetensors(data)


def test_safetensors_cut_anywhere_is_truncated():
    data = single(5)
    for length in range(1, len(data)):
        with pytest.raises(InputError, match="truncated"):
            load_safetensors(data[:length])


def test_hub_shards_are_read_together_and_without_their_weights(hub):
    files = sharded(4)
    hub.add("acme/tiny", files | {"consolidated.safetensors": single(96)})
    together = threading.Barrier(4, timeout=10)
    hub.before_request = lambda request: request.at_storage and together.wait()
    assert parameters(load("acme/tiny")) == 4 * 24
    reads = [request for request in hub.requests if request.at_storage]
    assert len(reads) == 8
    for request in reads:
        header_end = 8 + struct.unpack_from("<Q", files[request.path.rpartition("/")[2]])[0]
        assert int(request.range.rpartition("-")[2]) < header_end


def test_a_missing_hub_shard(hub):
    hub.add("acme/tiny", {name: data for name, data in sharded(3).items() if "00002-" not in name})
    with pytest.raises(InputError, match="has no file model-00002-of-00003.safetensors"):
        load("acme/tiny")


# GGUF


def write_gguf(path, tensors=None, vocabulary=3, **options):
    """Tensors are (shape, type). By default, 64 parameters in float32."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_head_count_kv([4, 0])
    writer.add_rope_freq_base(0.5)
    writer.add_token_list([f"token{number}" for number in range(vocabulary)])
    writer.add_token_types([1] * vocabulary)
    writer.add_array("nested", [[1, 2], [3]])
    for name, (shape, kind) in (tensors or {"norm.weight": ((64,), Type.F32)}).items():
        writer.add_tensor(name, zeros(*gguf.quant_shape_to_byte_shape(shape, kind), **UINT8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


LLAMA = {
    "token_embd.weight": ((10, 256), Type.Q4_K),
    "rope_freqs.weight": ((8,), Type.F32),
    "blk.0.attn_norm.weight": ((256,), Type.F32),
    "blk.0.attn_output.weight": ((3, 256), Type.Q8_0),
    "blk.0.ffn_up_exps.weight": ((2, 3, 256), Type.BF16),
    "output.weight": ((10, 256), Type.Q6_K),
}
LLAMA_PARAMETERS = 256 * (10 + 1 + 3 + 6 + 10)


@pytest.fixture(scope="module")
def small_gguf(tmp_path_factory):
    tensors = {"a.weight": ((1, 32), Type.Q8_0), "b.weight": ((8,), Type.F32)}
    return write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", tensors).read_bytes()


@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
def test_gguf_tensors_and_metadata(tmp_path, endianess):
    model = load(write_gguf(tmp_path / "model.gguf", LLAMA, endianess=endianess))
    # A block of Q4_K is 144 bytes and of Q6_K 210, for 256 values; of Q8_0, 34 for 32.
    assert [(w.shape, w.dtype, w.format, w.bytes, w.role) for w in model.weights] == [
        ((10, 256), "float16", "q4_k", 10 * 144, "embedding"),
        ((8,), "float32", None, 32, "other"),
        ((256,), "float32", None, 1024, "other"),
        ((3, 256), "float16", "q8_0", 24 * 34, "linear"),
        ((2, 3, 256), "bfloat16", None, 6 * 256 * 2, "experts"),
        ((10, 256), "float16", "q6_k", 10 * 210, "head"),
    ]
    assert parameters(model) == LLAMA_PARAMETERS
    assert model.metadata == {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.attention.head_count_kv": [4, 0],
        "llama.rope.freq_base": 0.5,
        "tokenizer.ggml.tokens.length": 3,
        "tokenizer.ggml.token_type.length": 3,
        "nested.length": 2,
    }


def test_every_gguf_type_agrees_with_the_gguf_reader(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {kind.name: ((3, 512), kind) for kind in Type})
    expected = [(tensor.name, tensor.n_elements, tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors]
    assert [(weight.name, weight.count, weight.bytes) for weight in load(path).weights] == expected


def test_a_gguf_type_newer_than_the_package(small_gguf):
    entry = b"a.weight" + struct.pack("<I2Q", 2, 32, 1)
    model = load(InMemory("m.gguf", small_gguf.replace(entry + bytes([Type.Q8_0]), entry + bytes([200]))))
    assert (model.weights[0].format, model.weights[0].bytes) == ("type_200", 64)  # 34 bytes, aligned to 32
    assert "does not know type_200" in assumed(model)


def test_split_gguf(tmp_path):
    write_gguf(tmp_path / "Q4_K/model.gguf", LLAMA, split_max_tensors=2, small_first_shard=True)
    first, *_, last = sorted(tmp_path.glob("Q4_K/*"))
    for path in (tmp_path, first, last):
        model = load(path)
        assert (parameters(model), model.metadata["llama.block_count"]) == (LLAMA_PARAMETERS, 2)
    last.unlink()
    with pytest.raises(InputError, match=f"Cannot read .*{last.name}"):
        load(tmp_path)
    with pytest.raises(InputError, match="one of 4 parts"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_a_gguf_repository_with_several_types_and_projectors(hub, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", LLAMA).read_bytes()
    files = {"tiny-Q4_K_M.gguf": model, "Q8_0/tiny-Q8_0.gguf": model, "imatrix.gguf": b""}
    for kind in (Type.BF16, Type.F16, Type.F32):
        projector = write_gguf(tmp_path / kind.name, {"mm.0.weight": ((5, 8), kind)})
        files[f"mmproj-{kind.name}.gguf"] = projector.read_bytes()
    hub.add("acme/tiny", files)
    with pytest.raises(InputError, match="Q8_0/tiny-Q8_0.gguf, tiny-Q4_K_M.gguf. Name one, such as acme/tiny/Q8_0/"):
        load("acme/tiny")
    for text in ("acme/tiny/Q8_0/tiny-Q8_0.gguf", f"{hub.url}/acme/tiny/blob/main/tiny-Q4_K_M.gguf"):
        loaded = load(text)
        assert parameters(loaded) == LLAMA_PARAMETERS + 40
        assert by_name(loaded)["mmproj.mm.0.weight"].dtype == "float16"
        assert "mmproj-F16.gguf is counted" in assumed(loaded)
    assert parameters(load("acme/tiny/mmproj-F32.gguf")) == 40


@pytest.mark.parametrize(
    ("neighbours", "counted"),
    [
        (["mmproj-model-f16.gguf", "tiny-Q8_0.gguf"], True),
        (["mmproj-tiny-f16.gguf", "other-Q8_0.gguf"], True),
        (["mmproj-f16.gguf", "other-Q8_0.gguf"], False),
        (["mmproj-other-f16.gguf"], False),
    ],
)
def test_a_local_projector_counts_only_if_it_is_this_models(tmp_path, neighbours, counted):
    for name in neighbours:
        write_gguf(tmp_path / name)
    model = load(write_gguf(tmp_path / "tiny-Q4_K_M.gguf"))
    assert parameters(model) == (128 if counted else 64)
    assert neighbours[0] in assumed(model)


def test_a_long_gguf_header_takes_few_requests_and_little_more(hub, tmp_path):
    data = write_gguf(tmp_path / "model.gguf", vocabulary=30_000).read_bytes()
    hub.add("acme/tiny", {"model.gguf": Padded(data, 10**10)})
    assert load("acme/tiny").metadata["tokenizer.ggml.tokens.length"] == 30_000
    assert hub.bytes_sent(".gguf") < 2 * len(data)
    assert sum(request.at_storage for request in hub.requests) <= 6


def gguf_start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


ONE_KEY = gguf_start(keys=1) + struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        *STAND_INS,
        (single(5), "does not begin with GGUF"),
        (gguf_start(version=1), "version 1"),
        (gguf_start(), "no tensors"),
        (Padded(gguf_start(tensors=2**40), 2**50), "claims 1,099,511,627,776 tensors"),
        (Padded(gguf_start(keys=1) + struct.pack("<Q", 2**40), 2**50), "header claims over"),
        (Padded(ONE_KEY + struct.pack("<IIQ", 9, 8, 2**40), 2**50), "lists claim"),
        (ONE_KEY + struct.pack("<I", 77), "unknown type 77"),
        (ONE_KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf(data, words):
    with pytest.raises(InputError, match=f"^model.gguf .*{words}"):
        load(InMemory("model.gguf", data))


def test_gguf_cut_anywhere_is_truncated(small_gguf):
    for length in range(1, len(small_gguf)):
        with pytest.raises(InputError, match="truncated"):
            load(InMemory("model.gguf", small_gguf[:length]))


def test_without_the_gguf_package(monkeypatch, small_gguf):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match=r'llmmem checkout, run: pip install "\.\[gguf\]"'):
        load(InMemory("model.gguf", small_gguf))


# Both


def read_or_refused(name, data):
    with suppress(InputError):
        weights = load(InMemory(name, data)).weights
        assert all(part >= 0 for weight in weights for part in weight.parts)
        assert sum(weight.bytes for weight in weights) <= len(data)


@quickly
@given(changes=st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_files_are_read_or_refused(small_gguf, changes):
    for name, original in (("m.gguf", small_gguf), ("m.safetensors", save(PACKED["awq"]))):
        data = bytearray(original)
        for position, value in changes:
            data[position % len(data)] = value
        read_or_refused(name, bytes(data))


SCALARS = st.sampled_from([None, True, "", "F32", 0.5, float("nan")]) | st.integers()
VALUES = SCALARS | st.lists(SCALARS | st.just([]), max_size=3)


@quickly
@given(st.sampled_from(list(ENTRY)), VALUES)
def test_any_value_in_a_safetensors_entry_is_read_or_refused(key, value):
    read_or_refused("m.safetensors", framed({"w": ENTRY | {key: value}, "__metadata__": value}, 8))


PACKED_NAMES = sorted({name for arrays in PACKED.values() for name in arrays} | {"weight_packed", "scale"})
ARRAYS = st.builds(np.zeros, st.lists(st.integers(0, 4), max_size=3), st.sampled_from(["int32", "uint8", "int8"]))


@quickly
@given(st.dictionaries(st.sampled_from(PACKED_NAMES), ARRAYS, min_size=4))
def test_folding_never_loses_or_repeats_a_byte(arrays):
    model = load_safetensors(save({f"up.{name}": array for name, array in arrays.items()}))
    assert sum(weight.bytes for weight in model.weights) == sum(array.nbytes for array in arrays.values())
    assert len(by_name(model)) == len(model.weights)


def test_a_summary_of_headers_never_imports_torch(hub, tmp_path):
    hub.add("acme/tiny", sharded())
    code = (
        "import sys, llmmem;print([llmmem.summary(name).parameters for name in sys.argv[1:]], 'torch' in sys.modules)"
    )
    names = ["acme/tiny", write(tmp_path / "folder", sharded()), write_gguf(tmp_path / "model.gguf", LLAMA)]
    run = subprocess.run([sys.executable, "-c", code, *names], capture_output=True, text=True)
    assert (run.stdout.strip(), run.stderr) == (f"[48, 48, {LLAMA_PARAMETERS}] False", "")
