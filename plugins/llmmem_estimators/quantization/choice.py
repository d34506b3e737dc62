"""Choosing the scheme from the flags and the config, and refusing what does not agree."""

from collections.abc import Iterable

from llmmem import PRECISIONS, EmptyModel, InputError, Settings, SummarySettings, look_up, registered
from llmmem_estimators.quantization.formats import BUILT_IN, Format, given_options
from llmmem_estimators.quantization.scheme import Scheme
from llmmem_estimators.quantization.settings import QLoraSettings, QuantizationSettings

_FLOATS = {*PRECISIONS, *PRECISIONS.values()}
_DROP_CONFIG = "add --set quantization_config=null to start from unquantized weights"


def choose(model: EmptyModel, stated: Scheme | None) -> Scheme | None:
    """The config's scheme wins, as it does when loading, so the flags may only repeat it."""
    settings = model.settings
    asked = _asked(settings)
    if stated and asked:
        _check_agreement(model, stated, asked)
    chosen = stated or asked
    _check_options(model, chosen, stated)
    return chosen


def _asked(settings: Settings) -> Scheme | None:
    name = settings[QuantizationSettings].quantization
    if settings[QLoraSettings].qlora:
        if name not in (None, "nf4", "int4"):
            raise InputError(
                f"--qlora means nf4, so it conflicts with --quantization {name}. "
                f"For adapters over {name} weights, give --lora_rank in place of --qlora."
            )
        name = "nf4"
    if name is None:
        return None
    if name in _FLOATS:
        raise InputError(f"--quantization {name} is not a quantized format. Use --precision {name}.")
    formats = {known: format for known, format in registered().weight_formats.items() if known not in _FLOATS}
    format = look_up(formats, name, "--quantization")
    if isinstance(format, Format):
        return format.scheme(settings)
    return Scheme(name, lambda weights: format(weights, settings), given_options(settings))


def _check_agreement(model: EmptyModel, stated: Scheme, asked: Scheme) -> None:
    is_qlora = model.settings[QLoraSettings].qlora
    if stated.name != asked.name:
        flag = "--qlora, which means nf4," if is_qlora else f"--quantization {asked.name}"
        cure = "Give --lora_rank in its place" if is_qlora else "Leave the flag out"
        raise InputError(
            f"{flag} conflicts with the config of {model.name}, which says {stated.name}. {cure}, or {_DROP_CONFIG}."
        )
    if is_qlora and not stated.options["double_quant"]:
        model.assume("The checkpoint was saved without double quantization, and --qlora leaves it so.")


def _check_options(model: EmptyModel, chosen: Scheme | None, stated: Scheme | None) -> None:
    rows = _table_rows(model.settings, chosen)
    for option, value in given_options(model.settings).items():
        if _takes(rows, option):
            continue
        if chosen is None or option not in chosen.options:
            takers = " or ".join(name for name in BUILT_IN if name != "int4" and option in BUILT_IN[name].options)
            cause = f"does not apply to {chosen.name}" if chosen else "has no format to apply to"
            cure = "Leave it out" if stated else f"Leave it out, or give --quantization {takers}"
            raise InputError(f"--{option} {cause}: it is an option of {takers}. {cure}.")
        if chosen.options[option] != value:
            raise InputError(
                f"--{option} conflicts with the config of {model.name}, where it is {chosen.options[option]}. "
                f"Leave it out, or give --quantization {chosen.name} and {_DROP_CONFIG}."
            )


def _table_rows(settings: Settings, chosen: Scheme | None) -> list[str]:
    """An option may be meant for the dtype table: for its default rows only when the model is not quantized."""
    table = settings[SummarySettings]
    is_meant = "dtypes" in table.model_fields_set or (chosen is None and "dtypes" in settings.to_dict())
    return [name.lower() for name in table.dtypes] if is_meant else []


def _takes(names: Iterable[str], option: str) -> bool:
    """A third party's format may read any option."""
    formats = (registered().weight_formats.get(name) for name in names if name not in _FLOATS)
    return any(not isinstance(format, Format) or option in format.options for format in formats)
