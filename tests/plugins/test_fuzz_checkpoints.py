"""Damaged headers and indexes give an answer or an `InputError`, in the loader and in what reads its records."""

import json
import math
import struct

from hypothesis import given
from hypothesis import strategies as st

import llmmem
from fuzzing import ODD_VALUES, answers_or_refuses, examples, mutated, spliced

DATA_BYTES = 2**16
BYTES = [b"", b"\0", b"\1", b"\x09", b"\xff", b"\xff" * 8, b"\0" * 8, b"GGUF", b"{"]
NAMES = ["", ".", "a..b", "0", "a.weight.b", "a.qweight", "a.scales", "a.qzeros", "a_blocks", "a_scales", "a.weight"]
NAMES += ["a.weight_scale", "lm_head.weight", "a.².weight", "a." * 60, "a." * 999, f"blk.{'9' * 30}.a", "blk.1.ssm_a"]
SHAPES = st.lists(st.sampled_from([0, 1, 2, 8, 32, 2**40]), max_size=3)
TENSORS = st.dictionaries(st.sampled_from(NAMES), SHAPES, max_size=3)


def described(path):
    summary = llmmem.summary(str(path))
    json.dumps(summary.to_dict())
    return str(summary)


def safetensors_header(tensors, dtypes):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for (name, shape), (dtype, width) in zip(tensors.items(), dtypes, strict=False):
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + math.prod(shape) * width]}
    return header


def framed(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def write(path, header):
    path.write_bytes(header + bytes(DATA_BYTES))
    return path


HEADER = safetensors_header({"a.weight": [4, 8], "a.bias": [4]}, [("F16", 2)] * 2)
DTYPES = st.lists(st.sampled_from([("F16", 2), ("I32", 4), ("U8", 1), ("F8_E4M3", 1), ("NEW", 1)]), min_size=3)


@examples(300)
@given(
    st.builds(safetensors_header, TENSORS, DTYPES).map(framed)
    | mutated(HEADER, NAMES).map(framed)
    | spliced(framed(HEADER), BYTES)
)
def test_safetensors_headers(tmp_path, header):
    with answers_or_refuses():
        described(write(tmp_path / "model.safetensors", header))


INDEX = {"metadata": {"total_size": 72}, "weight_map": {"a.weight": "one.safetensors", "a.bias": "one.safetensors"}}
FILES = st.sampled_from([".", "/", "a/b", "model.safetensors.index.json", "one.safetensors/"])


@examples(100)
@given(mutated(INDEX, values=ODD_VALUES | FILES))
def test_safetensors_indexes(tmp_path, index):
    write(tmp_path / "one.safetensors", framed(HEADER))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with answers_or_refuses():
        described(tmp_path)


def gguf_string(text):
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def gguf_value(value):
    """Return the type's code and the bytes. A list takes the type of its first item."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(data for _, data in items)
    if isinstance(value, int):
        return (7, bytes([value])) if isinstance(value, bool) else (11, struct.pack("<q", min(value, 2**63 - 1)))
    return (12, struct.pack("<d", value)) if isinstance(value, float) else (8, gguf_string(str(value)))


def gguf_header(metadata, tensors, kind=0):
    data, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), 0
    for key, (code, value) in ((key, gguf_value(value)) for key, value in metadata.items()):
        data += gguf_string(key) + struct.pack("<I", code) + value
    for name, shape in tensors.items():
        data += gguf_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        offset = min(offset + 4 * math.prod(shape), 2**63)
    return data


COUNTS = {"block_count": 2, "embedding_length": 32, "attention.head_count": [2, 2], "context_length": 64}
METADATA = {"general.architecture": "a"} | {f"a.{key}": value for key, value in COUNTS.items()}
KEYS = ["attention.head_count_kv", "attention.key_length", "attention.sliding_window", "expert_used_count"]
KEYS = [f"a.{key}" for key in (*KEYS, "attention.sliding_window_pattern", "attention.shared_kv_layers", "expert_count")]
KEYS += ["general.alignment", "general.file_type", "split.count"]
WEIGHTS = {"token_embd.weight": [32, 8], "blk.0.attn_q.weight": [32, 32], "blk.1.ffn_up.weight": [32, 64]}
MORE_WEIGHTS = st.dictionaries(st.sampled_from([*WEIGHTS, *NAMES, "blk.0.ffn_up_exps.weight"]), SHAPES, max_size=2)


def estimated(path):
    return llmmem.estimate_inference(str(path), engine="llama.cpp", gpu="l4")


def test_the_undamaged_files_are_valid(tmp_path):
    assert "36" in described(write(tmp_path / "model.safetensors", framed(HEADER)))
    assert estimated(write(tmp_path / "model.gguf", gguf_header(METADATA, WEIGHTS))).verdict == "fits"


@examples(300)
@given(
    st.builds(gguf_header, mutated(METADATA, KEYS), st.just(WEIGHTS))
    | st.builds(gguf_header, st.just(METADATA), MORE_WEIGHTS.map(WEIGHTS.__or__), st.sampled_from([0, 1, 2, 24, 999]))
    | spliced(gguf_header(METADATA, WEIGHTS), BYTES)
)
def test_gguf_headers(tmp_path, header):
    with answers_or_refuses():
        described(write(tmp_path / "model.gguf", header))
        json.dumps(estimated(tmp_path / "model.gguf").to_dict())
