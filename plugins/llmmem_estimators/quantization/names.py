"""What a weight's name says about it, and matching it against the lists of modules in a config."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from llmmem import Weight

_ROUTER = re.compile(r"(?:(?:mlp|moe|ffn|feed_forward|mixer)\.gate|router|shared_expert_gate|ffn_gate_inp\w*)(?:\.|$)")
_TOWER = re.compile(r"(?:^|\.)(?:(?:embed_)?(?:vision|visual|audio)\w*|\w*_projector|mmproj)\.")
_INDEX = re.compile(r"\.(\d+)\.")

# A config names modules as its checkpoint does, and transformers 5 renames some of them while loading.
_SAVED_AS = (
    (r"^model\.language_model\.", ("language_model.model.", "model.")),
    (r"^model\.(?=vis|audio|multi_modal)", ("",)),
    (r"^lm_head", ("language_model.lm_head",)),
    (r"vision_tower\.(?!vision_model)", ("vision_tower.vision_model.",)),
    (r"\.mlp\.(?=experts|gate$)", (".block_sparse_moe.",)),
    (r"experts\.gate_up_proj$", ("experts.0.gate_proj", "experts.0.w1")),
    (r"experts\.up_proj$", ("experts.0.up_proj",)),
    (r"experts\.down_proj$", ("experts.0.down_proj", "experts.0.w2")),
)


def is_router(weight: Weight) -> bool:
    return bool(_ROUTER.search(weight.module))


def is_expert(weight: Weight) -> bool:
    return weight.role == "experts" or (weight.role == "linear" and ".experts." in weight.name)


def in_tower(weight: Weight) -> bool:
    """Whether it belongs to the image or audio encoder in front of a language model."""
    return bool(_TOWER.search(weight.name))


def block_index(weight: Weight) -> int | None:
    found = _INDEX.search(f".{weight.name}")
    return int(found[1]) if found else None


def is_projection(weight: Weight) -> bool:
    """Whether it is one of the matrices that quantizers take by default: not a head, a router or tied."""
    return weight.role in ("linear", "experts") and not weight.aliases and not is_router(weight)


def saved_names(weight: Weight) -> list[str]:
    """The names that its layer may have in a checkpoint. The first expert stands for a stack."""
    names = [weight.name.removesuffix(".weight")]
    for pattern, replacements in _SAVED_AS:
        names += [re.sub(pattern, new, name) for name in names if re.search(pattern, name) for new in replacements]
    return names


def listed_in(entries: Iterable[str]) -> Callable[[Weight], bool]:
    """Make a test for a skip list. An entry is a regular expression for a run of whole components, or a suffix."""
    entries = [entry.removesuffix(".weight") for entry in entries if entry]
    if not entries:
        return lambda weight: False
    pattern = re.compile(rf"(?:^|\.)(?:{'|'.join(map(_as_regex, entries))})(?:(?<=\.)|\.|$)")
    suffixes = tuple(entries)
    return lambda weight: any(name.endswith(suffixes) or pattern.search(name) for name in saved_names(weight))


def _as_regex(entry: str) -> str:
    """Lists written for other engines hold wildcards, such as `*visual*`."""
    try:
        re.compile(f"(?:{entry})")
    except re.error:
        return fnmatch.translate(entry)
    return entry
