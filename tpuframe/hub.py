"""The files of a model, in a folder or on the hub."""

import contextlib
import contextvars
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, cast

from etils import epath

from tpuframe.errors import RunError, UserError
from tpuframe.storage import names_in, to_path

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
"""OWNER/NAME, and perhaps @REVISION: a branch, a tag or a commit."""
_CHOICES = "Give a run directory, a Hugging Face folder or a hub name such as google/flan-t5-small."
_WEIGHT_FILES = (".safetensors", ".bin", ".msgpack")

Fetching = Literal["all", "headers", "nothing"]
# Every family and tokenizer reads through `ModelFiles`, so none of them has to pass this on.
_fetching = contextvars.ContextVar[Fetching]("fetching", default="all")
_Answers = dict[tuple[str, str], epath.Path | None]
_answers = contextvars.ContextVar[_Answers | None]("answers", default=None)


@contextlib.contextmanager
def fetching(what: Fetching) -> Iterator[None]:
    """Limits downloads, for a command that only checks or plans. Cached files are always used.

    With `headers`, a file of weights is read in parts, so its header costs only its own bytes.
    With `nothing`, a file that is not cached raises `RunError`.
    """
    token = _fetching.set(what)
    try:
        yield
    finally:
        _fetching.reset(token)


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Remembers where each hub file is. Several readers want the same ones, at a request each."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def fetches_weights() -> bool:
    return _fetching.get() == "all"


class ModelFiles:
    """A folder wins over a hub model of the same name. Hub files are fetched as they are needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        path = to_path(name)
        self.folder = path if path.is_dir() else None
        if self.folder is None and path.exists():
            raise UserError(f"{name} is a file; give the folder that holds it and its config.json.")
        if self.folder is None and not HUB_NAME.fullmatch(name):
            raise UserError(f"there is no folder {name}. {_CHOICES}")

    def find(self, file: str) -> epath.Path | None:
        """Where a file can be read, or None if the model has no such file."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).exists() else None
        answers = _answers.get()
        if answers is None or not fetches_weights():
            return self._find_on_hub(file)
        if (self.name, file) not in answers:
            answers[self.name, file] = self._find_on_hub(file)
        return answers[self.name, file]

    def _find_on_hub(self, file: str) -> epath.Path | None:
        import huggingface_hub
        from huggingface_hub import constants, errors

        try:
            if not fetches_weights():
                cached = self._cached(file)
                if cached is not None:  # The cache also knows of files that a model lacks.
                    return epath.Path(cached) if isinstance(cached, str) else None
                if _fetching.get() == "nothing":
                    raise RunError(f"{self.name} has not been downloaded")
                if file.endswith(_WEIGHT_FILES) and not constants.HF_HUB_OFFLINE:
                    return self._in_parts(file)
            return epath.Path(
                huggingface_hub.hf_hub_download(self._repository, file, revision=self._revision)
            )
        except errors.LocalEntryNotFoundError as error:
            # The client says this of every time-out, 429 and 5xx, and of a mirror's plain 404.
            is_known_absent = self._cached(file) is not None
            if is_known_absent or constants.HF_HUB_OFFLINE or _status(error.__cause__) == 404:
                return None
            raise self._failure(file, error.__cause__ or error) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._failure(file, error) from None

    def _cached(self, file: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self._repository, file, revision=self._revision)

    def _in_parts(self, file: str) -> epath.Path | None:
        from huggingface_hub import hf_hub_url

        from tpuframe.hub_ranges import HubFile

        url = hf_hub_url(self._repository, file, revision=self._revision)
        try:
            return cast(epath.Path, HubFile(url))
        except Exception as error:  # The HTTP client's errors differ between releases.
            if _status(error) == 404:
                return None
            raise self._failure(file, error) from None

    def _failure(self, file: str, error: BaseException) -> Exception:
        """A refusal is the user's to mend. An outage may pass, so a restart should try again."""
        from huggingface_hub.errors import GatedRepoError, HFValidationError

        if isinstance(error, GatedRepoError):
            # The client's own text begins with a status and a request id.
            said = str(error.server_message or error).strip().splitlines()[-1]
            return UserError(
                f"{self.name} is gated. The hub says: {said}\nAccept its licence at "
                f"https://huggingface.co/{self._repository}, and set HF_TOKEN to a token of that "
                "account. `tpuframe launch` sends it to the hosts only with --env HF_TOKEN."
            )
        is_bad_name = isinstance(error, HFValidationError)
        start, status = f"there is no folder {self.name}, and the hub", _status(error)
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if is_bad_name or (400 <= status < 500 and status not in (408, 429)):
            private = " A private model needs HF_TOKEN." if status in (401, 403) else ""
            return UserError(f"{start} answered: {reason}\n{_CHOICES}{private}")
        return RunError(
            f"{start} cannot be reached for its {file} ({reason}). Try again, or set "
            "HF_HUB_OFFLINE=1 to use only what is cached."
        )

    def read(self, file: str) -> bytes | None:
        path = self.find(file)
        return None if path is None else path.read_bytes()

    def names(self) -> list[str]:
        """All file names, as far as they can be listed, to explain a refusal."""
        if self.folder is not None:
            return sorted(names_in(self.folder))
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(self._repository, revision=self._revision)
        except Exception:  # The HTTP client's errors differ between releases.
            return []

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        if path is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON ({error}); mend it or fetch it again.") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} does not hold a JSON object; mend it or fetch it again.")
        return values


def _status(error: BaseException | None) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)
