"""A complete shape, and the rules that it must obey."""

from dataclasses import dataclass

from llmmem import InputError, require_divisor
from llmmem_loaders.shape.settings import ShapeSettings


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Fields are named as the flags are."""

    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    intermediate_size: int
    num_mlp_linears: int
    vocab_size: int
    tied_embeddings: bool
    positions: str
    num_experts: int
    """0 for a dense model."""
    expert_interval: int
    topk: int
    context: int

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0 and (layer + 1) % self.expert_interval == 0

    @property
    def parameters(self) -> int:
        """For solving, where building each candidate would be too slow. Reports count the module's own."""
        width = self.hidden_size
        attention = 2 * width * (width + width // self.num_heads * self.num_kv_heads)
        mlp = self.num_mlp_linears * width * self.intermediate_size
        sparse_layers = self.num_layers // self.expert_interval if self.num_experts else 0
        sparse_extra = self.num_experts * (mlp + width) - mlp
        rows = self.vocab_size * (1 if self.tied_embeddings else 2) + self.context * (self.positions == "learned")
        return self.num_layers * (attention + mlp + 2 * width) + sparse_layers * sparse_extra + (rows + 1) * width


def checked_kv_heads(asked: ShapeSettings, heads: int, default: int) -> int:
    count = asked.kv_heads(heads) or default
    if count != int(count) or (asked.kv_size_ratio and heads % count):
        raise InputError(
            f"--kv_size_ratio {asked.kv_size_ratio:g} of {heads} heads is {count:g} KV heads, which cannot share them "
            "evenly. Give a ratio such as 1, 0.5 or 0.25 that does, or --num_kv_heads."
        )
    require_divisor("--num_kv_heads", int(count), heads, "query heads")
    return int(count)


def check_heads(hidden_size: int, heads: int, is_rotary: bool) -> None:
    require_divisor("--num_heads", heads, hidden_size, "of --hidden_size")
    if is_rotary and hidden_size // heads % 2:
        raise InputError(
            f"--hidden_size {hidden_size} over {heads} heads makes each {hidden_size // heads} wide, and rotary "
            "positions need an even width. Change either, or give --positions learned."
        )


def check_topk(topk: int, experts: int) -> None:
    if topk > experts:
        raise InputError(f"--topk {topk} is more than the {experts} experts. Lower it, or raise --num_experts.")
