"""This engine's flags, and the flags that it cannot honour."""

from typing import Annotated

from pydantic import AliasChoices, BeforeValidator, Field

from llmmem import Hardware, InferSettings, InputError, Layout, Settings, SettingsGroup

ENGINE = "llama.cpp"


def _parse_layers(value: object) -> object:
    return None if str(value) in ("all", "-1") else value


class LlamaCppSettings(SettingsGroup):
    title = "llama.cpp"
    commands = ("infer",)

    n_gpu_layers: Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_parse_layers)] = Field(
        None,
        validation_alias=AliasChoices("n_gpu_layers", "ngl"),
        description="layers on the card, as llama.cpp's -ngl counts them (default: all)",
    )
    # llama.cpp 7d442ab: `common/common.h`
    ubatch_size: int = Field(512, gt=0, le=2**24, description="tokens that llama.cpp computes at once, its -ub")
    swa_full: bool = Field(False, description="give sliding-window layers a full-length cache, as --swa-full does")
    sliding_window_pattern: int | None = Field(
        None, gt=0, description="for a GGUF that does not say: one layer in this many attends to the whole context"
    )


def check_flags(settings: Settings) -> None:
    if settings[InferSettings].engine != ENGINE:
        for name in settings[LlamaCppSettings].model_dump(exclude_defaults=True):
            raise InputError(f"--{name} is a setting of llama.cpp. Add --engine llama.cpp, or leave it out.")
    elif Layout.of(settings).num_gpus > 1:
        raise InputError(
            "--engine llama.cpp is modelled on one card. Leave out --num_gpus, --tp and --pp, "
            "or use --engine vllm or transformers."
        )


def refuse_cpu(hardware: Hardware) -> None:
    if hardware.is_cpu:
        raise InputError(
            "--engine llama.cpp is modelled with a card. In place of --gpu cpu, give --n_gpu_layers 0 "
            "and read what is on the host."
        )
