"""How vLLM 0.19 lays its KV pool out (vllm/v1/core/kv_cache_utils.py, vllm/v1/kv_cache_interface.py)."""

from collections import Counter
from collections.abc import Sequence

from llmmem import CacheLayer

BLOCK_TOKENS = 16


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Pool:
    """The pool of one GPU, which holds `layers` for its share of the KV heads."""

    def __init__(self, layers: Sequence[CacheLayer], ranks: int, element_bytes: int, batched_tokens: int) -> None:
        self._batched_tokens = batched_tokens
        self._state_bytes = sum(layer.state_bytes for layer in layers) // ranks
        kinds = Counter(
            (layer.window, layer.elements_per_token * element_bytes // min(ranks, layer.heads))
            for layer in layers
            if layer.elements_per_token
        )
        # Layers of each kind are dealt into groups of one size, and a kind's last group is padded.
        fewest, most = min(kinds.values(), default=1), max(kinds.values(), default=1)
        group = most if most < 1.25 * fewest else fewest
        self._kinds = [(window, size * group * -(-count // group)) for (window, size), count in kinds.items()]

    def request_bytes(self, tokens: int) -> int:
        """A sliding layer must also hold one step's tokens, and a block that straddles the window's edge."""
        total = self._state_bytes
        for window, size in self._kinds:
            blocks = _blocks(tokens) if window is None else _blocks(min(window - 1 + self._batched_tokens, tokens)) + 1
            total += blocks * BLOCK_TOKENS * size
        return total

    def capacity_tokens(self, pool_bytes: int) -> int | None:
        per_token = sum(size for _, size in self._kinds)
        return pool_bytes // (per_token * BLOCK_TOKENS) * BLOCK_TOKENS if per_token else None
