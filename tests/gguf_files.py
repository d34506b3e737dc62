"""GGUF files of several architectures, as llama.cpp lays them out."""

import math

import gguf
from gguf import GGMLQuantizationType as Type


def write_gguf(path, architecture, keys, tensors):
    """The tensors' data is a hole in the file, so a full-size model takes no disk. Matrices are f16."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        writer.add_key_value(
            f"{architecture}.{key}",
            value,
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),
        )
    size = 0
    for name, shape in tensors.items():
        is_half = len(shape) > 1 and not any(word in name for word in ("gate_inp", "conv1d", "ssm_a", "ssm_d.", "norm"))
        stored = math.prod(shape) * (2 if is_half else 4)
        name = name.removesuffix(".") if name.endswith((".", "bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor_info(name, shape, None, stored, Type.F16 if is_half else Type.F32)
        size += stored + -stored % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 32 + size)
    return path


def attention(width, heads, kv_heads, head):
    keys = (kv_heads * head, width)
    return {"attn_q": (heads * head, width), "attn_k": keys, "attn_v": keys, "attn_output": (width, heads * head)}


def mlp(width, inner, experts=0):
    shapes = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if experts:
        shapes = {f"{name}_exps": (experts, *shape) for name, shape in shapes.items()}
        shapes["ffn_gate_inp"] = (experts, width)
    return shapes | {"ffn_norm": (width,)}


def decoder(architecture, width, vocabulary, blocks, keys, tied=False):
    tensors = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    tensors |= {} if tied else {"output": (vocabulary, width)}
    for index, block in enumerate(blocks):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in (block | {"attn_norm": (width,)}).items()}
    common = {"block_count": len(blocks), "embedding_length": width, "vocab_size": vocabulary}
    return architecture, common | {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5} | keys, tensors


def heads(queries, keys, length, inner):
    counts = {"head_count": queries, "head_count_kv": keys, "key_length": length, "value_length": length}
    return {f"attention.{key}": value for key, value in counts.items()} | {"feed_forward_length": inner}


def llama(vocabulary=32000, experts=0, tied=False, head=128):
    keys = heads(16, 4, head, 7168) | ({"expert_count": experts, "expert_used_count": 2} if experts else {})
    return decoder("llama", 2048, vocabulary, [attention(2048, 16, 4, head) | mlp(2048, 7168, experts)] * 4, keys, tied)


def gemma(**changes):
    norms = {"post_attention_norm": (1024,), "post_ffw_norm": (1024,), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    keys = heads(8, 4, 256, 4096) | {"attention.sliding_window": 1024} | changes
    return decoder("gemma3", 1024, 8192, [attention(1024, 8, 4, 256) | mlp(1024, 4096) | norms] * 6, keys, tied=True)


def latent():
    block = {"attn_q": (16 * 192, 2048), "attn_kv_a_mqa": (576, 2048), "attn_kv_a_norm": (512,)}
    block |= {"attn_k_b": (16, 512, 128), "attn_v_b": (16, 128, 512), "attn_output": (2048, 2048)}
    keys = heads(16, 1, 576, 4096) | {"attention.value_length": 512, "attention.kv_lora_rank": 512}
    keys |= {"attention.key_length_mla": 192, "attention.value_length_mla": 128, "rope.dimension_count": 64}
    keys |= {"leading_dense_block_count": 27, "expert_feed_forward_length": 64, "expert_shared_count": 0}
    return decoder("deepseek2", 2048, 4096, [block | mlp(2048, 4096)] * 27, keys)


def mamba():
    block = {"ssm_in": (4096, 1024), "ssm_conv1d": (2048, 4), "ssm_conv1d.bias": (2048,), "ssm_x": (96, 2048)}
    block |= {"ssm_dt": (2048, 64), "ssm_dt.bias": (2048,), "ssm_a": (2048, 16), "ssm_d.": (2048,)}
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": 2048, "ssm.state_size": 16, "ssm.time_step_rank": 64}
    keys |= {"attention.head_count": 0, "feed_forward_length": 0}
    return decoder("mamba", 1024, 1024, [block | {"ssm_out": (1024, 2048)}] * 4, keys)


def hybrid():
    """Three gated DeltaNet layers to each attention layer."""
    common = {name: shape for name, shape in mlp(1024, 4096).items() if name != "ffn_norm"}
    common["post_attention_norm"] = (1024,)
    full = attention(1024, 8, 2, 256) | {"attn_q": (4096, 1024), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    linear = {"attn_qkv": (8192, 1024), "attn_gate": (4096, 1024), "ssm_conv1d": (8192, 4), "ssm_dt.bias": (32,)}
    linear |= {"ssm_a": (32,), "ssm_beta": (32, 1024), "ssm_alpha": (32, 1024), "ssm_norm": (128,)}
    linear["ssm_out"] = (1024, 4096)
    keys = heads(8, 2, 256, 4096) | {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.time_step_rank": 32}
    keys |= {"ssm.group_count": 16, "full_attention_interval": 4}
    return decoder("qwen35", 1024, 1024, ([linear | common] * 3 + [full | common]) * 2, keys)


MODELS = {
    "dense": llama(),
    "small vocabulary": llama(1024),
    "tied": llama(128256, tied=True),
    "experts": llama(1024, experts=8),
    "sliding": gemma(**{"attention.sliding_window_pattern": 6}),
    "latent": latent(),
    "mamba": mamba(),
    "hybrid": hybrid(),
}
