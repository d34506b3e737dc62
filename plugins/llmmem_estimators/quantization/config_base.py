"""The base of the typed readers of a `quantization_config`."""

from pydantic import BaseModel, ConfigDict, model_validator


class Section(BaseModel):
    """The fields that decide storage, with their library's defaults. The others are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        """null means the default, except that fp8 without a block size has one scale a matrix."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None or key == "weight_block_size"}


class Unmodelled(Exception):
    """The config asks for storage that has no rule here. The argument names it."""
