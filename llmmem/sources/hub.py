"""Files on the Hugging Face Hub. Tokens, cache, mirror and offline mode are huggingface_hub's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmmem.errors import InputError, NotFoundError, one_line
from llmmem.settings import ModelSettings
from llmmem.sources.base import Source
from llmmem.sources.local import read_within


class HubSource(Source):
    def __init__(
        self, text: str, repo_id: str, settings: ModelSettings, file: str | None = None, is_name: bool = False
    ) -> None:
        super().__init__(text)
        self.location = repo_id
        self.file = file
        self.is_name = is_name
        self.revision = settings.revision
        self._cache_dir = settings.cache_dir

    def files(self) -> list[str]:
        from huggingface_hub import model_info

        with self._explained():
            return [file.rfilename for file in model_info(self.location, revision=self.revision).siblings or []]

    def read(self, name: str, limit: int) -> bytes | None:
        from huggingface_hub import errors, hf_hub_download

        with self._explained():
            try:
                path = hf_hub_download(self.location, name, revision=self.revision, cache_dir=self._cache_dir)
            except errors.RemoteEntryNotFoundError:
                return None
            with open(path, "rb") as stream:
                return read_within(stream, limit, self.describe(name))

    def read_range(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        raise NotImplementedError

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise NotFoundError(f"{self.text} was not found.") from error
        except OSError as error:
            raise InputError(one_line(error)) from error
