"""vLLM's own flags."""

from pydantic import Field

from llmmem import SettingsGroup

VERSION = "0.19"


class VllmSettings(SettingsGroup):
    title = "vLLM"
    commands = ("infer",)

    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="the share of the card that vLLM takes")
    max_num_batched_tokens: int | None = Field(
        None, gt=0, le=2**24, description="tokens in one step (default: the server's)"
    )
    max_num_seqs: int | None = Field(None, gt=0, le=2**24, description="requests in one step (default: the server's)")
    enforce_eager: bool = Field(False, description="capture no CUDA graphs")
