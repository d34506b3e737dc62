"""Which tensor type each GGUF mix gives each matrix (llama.cpp b9222: `src/llama-quant.cpp`, no importance matrix)."""

from typing import NamedTuple

# The type that a mix uses unless a rule below raises it.
BASE_TYPES = {
    **{name: name for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k")},
    **{name: name[:4] for name in ("q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")},
    **{name: name for name in ("q6_k", "iq4_nl", "iq4_xs", "f16")},
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}


class Place(NamedTuple):
    """Where a matrix sits, and what the rules ask about its model."""

    layer: int
    layers: int
    queries_per_key: int
    experts: int

    @property
    def is_sensitive(self) -> bool:
        """The first and last eighths of the layers, and every third one between."""
        first, last = self.layers // 8, 7 * self.layers // 8
        return not first <= self.layer < last or (self.layer - first) % 3 == 2


def tensor_type(mix: str, kind: str, place: Place) -> str:
    base = BASE_TYPES[mix]
    if base == "f16":
        return base
    if kind in ("key", "value") and place.experts == 8:
        return "q8_0"
    rules = {"value": _value, "down": _down, "attention_output": _attention_output}
    chosen = rules[kind](place).get(mix, base) if kind in rules else base
    # The shape that llama.cpp takes for a 70B model, whose values are small enough to be given more bits.
    if kind == "value" and place.layers == 80 and place.queries_per_key > 1 and chosen in ("q3_k", "q4_k"):
        return "q5_k"
    return chosen


def _value(place: Place) -> dict[str, str]:
    raised = {"q2_k": "q3_k", "q3_k_m": "q5_k" if place.layer < 2 else "q4_k", "q3_k_l": "q5_k"}
    if place.queries_per_key >= 4:
        raised |= {"q2_k": "q4_k", "iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if place.layer < 4:
        raised["q4_k_s"] = "q5_k"
    return raised | _sensitive(place)


def _down(place: Place) -> dict[str, str]:
    raised = {"q2_k": "q3_k", "q3_k_m": "q5_k" if place.layer < place.layers // 16 else "q4_k", "q3_k_l": "q5_k"}
    if place.layer < place.layers // 8:
        raised |= dict.fromkeys(("q4_k_s", "iq4_nl", "iq4_xs"), "q5_k")
    return raised | _sensitive(place)


def _attention_output(place: Place) -> dict[str, str]:
    if place.experts == 8:
        return dict.fromkeys(("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"), "q5_k")
    return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}


def _sensitive(place: Place) -> dict[str, str]:
    return {"q4_k_m": "q6_k", "q5_k_m": "q6_k"} if place.is_sensitive else {}
