"""Guessing from a tensor's name and shape what a header does not say: buffer or parameter, and of which layer."""

import re
from dataclasses import replace
from typing import Literal

from llmmem import Weight

_BUFFER = re.compile(
    r"(?:^|\.)(?:running_(?:mean|var)|num_batches_tracked|masked_bias|(?:\w+_)?(?:mask|inv_freq|position_ids)"
    r"|(?:cos|sin)_cached|freqs_(?:cis|cos|sin)|relative_(?:position_index|coords_table)|_float_tensor|_extra_state"
    r"|e_score_correction_bias|exp_probs_b\.bias|rope_(?:freqs|factors_\w+)\.weight)$"
)
_HEAD = re.compile(
    r"(?:^|\.)(?:lm_head|embed_out|output_layer|proj_out|predictions\.decoder|lm_head\.decoder)\.weight$"
)
_TOP_HEAD = re.compile(r"(?:output|head|head\.fc|fc|classifier|score)\.weight")
_EMBEDDING = re.compile(
    r"embed(?!.*proj)|embd|_emb$|^(?:wte|wpe|emb|shared|token_types|relative_attention_bias|attn_rel_b)$"
)
_NOT_A_MATRIX = re.compile(r"norm|conv|^ln_")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def guess_roles(weights: list[Weight]) -> list[Weight]:
    # GPT-2 holds its matrices as (inputs, outputs). Others reuse its names, so go by the fused projection's shape.
    fused = (weight.shape for weight in weights if weight.name.endswith("c_attn.weight") and len(weight.shape) == 2)
    has_conv1d = any(columns == 3 * rows for rows, columns in fused)
    return [_guess(weight, has_conv1d) for weight in weights]


def is_buffer(weight: Weight) -> bool:
    is_causal_mask = weight.name.endswith(("attn.bias", "attention.bias")) and len(weight.shape) == 4
    return is_causal_mask or weight.dtype in ("bool", "int64") or bool(_BUFFER.search(weight.name))


def _guess(weight: Weight, has_conv1d: bool) -> Weight:
    if is_buffer(weight):
        return replace(weight, is_buffer=True)
    role = _role(weight)
    return replace(
        weight,
        role=role,
        trainable=weight.format is None and not weight.dtype.startswith(("int", "uint")),
        transposed=has_conv1d and role == "linear" and weight.module.endswith(_CONV1D_LAYERS),
    )


def _role(weight: Weight) -> Literal["linear", "head", "embedding", "experts", "other"]:
    layer = next((part for part in reversed(weight.module.lower().split(".")) if not part.isdigit()), "")
    if not weight.count:
        return "other"
    if len(weight.shape) == 3 and re.search(r"experts|_exps", weight.name):
        return "experts"
    if len(weight.shape) != 2 or not weight.name.endswith(".weight") or _NOT_A_MATRIX.search(layer):
        return "other"
    if _TOP_HEAD.fullmatch(weight.name) or (_HEAD.search(weight.name) and not re.search(r"\.\d+\.", weight.name)):
        return "head"
    return "embedding" if _EMBEDDING.search(layer) else "linear"
