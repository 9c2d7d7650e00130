"""The files of a model, in a folder or on the hub."""

import json
import re
from typing import Any

from etils import epath

from tpuframe.errors import RunError, UserError
from tpuframe.storage import names_in, to_path

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
"""OWNER/NAME, and perhaps @REVISION: a branch, a tag or a commit."""
_CHOICES = "Give a run directory, a Hugging Face folder or a hub name such as google/flan-t5-small."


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
        import huggingface_hub
        from huggingface_hub import constants, errors

        try:
            return epath.Path(
                huggingface_hub.hf_hub_download(self._repository, file, revision=self._revision)
            )
        except errors.LocalEntryNotFoundError as error:
            # The client says this of every time-out, 429 and 5xx, and of a mirror's plain 404.
            is_known_absent = (
                huggingface_hub.try_to_load_from_cache(
                    self._repository, file, revision=self._revision
                )
                is not None
            )
            if is_known_absent or constants.HF_HUB_OFFLINE or _status(error.__cause__) == 404:
                return None
            raise self._failure(file, error.__cause__ or error) from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._failure(file, error) from None

    def _failure(self, file: str, error: BaseException) -> Exception:
        """A refusal is the user's to mend. An outage may pass, so a restart should try again."""
        from huggingface_hub.errors import HFValidationError

        is_bad_name = isinstance(error, HFValidationError)
        start, status = f"there is no folder {self.name}, and the hub", _status(error)
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if is_bad_name or (400 <= status < 500 and status not in (408, 429)):
            return UserError(f"{start} answered: {reason}\n{_CHOICES}")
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
