"""The files of one model, on the hub or in a folder."""

import json
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors

from lmloom import LmloomError

_ANSWERS = {
    401: "the hub rejects your token. Run `hf auth login`, or unset HF_TOKEN.",
    403: "the hub denies access. If the model is gated, accept its terms and run `hf auth login`.",
    429: "you have hit the hub's rate limit. Wait a few minutes, or run `hf auth login`.",
}


class Repository:
    """`name` is a folder, or a hub name with an optional "@revision".

    An error inside its `with` block comes out with the model's name before it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = Path(name) if name and Path(name).is_dir() else None
        self._id, _, self._revision = name.partition("@")
        self._found: dict[str, Path | None] = {}

    def __str__(self) -> str:
        return f"hf:{self._name}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, LmloomError):
            raise LmloomError(f"{self}: {error}") from None

    def find(self, file: str) -> Path | None:
        """The file, downloaded if it has to be, or None if the model has no such file."""
        if file not in self._found:
            self._found[file] = self._find(file)
        return self._found[file]

    def _find(self, file: str) -> Path | None:
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        try:
            return self._download(file)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error  # A mirror's 404 has no code, and ends up here.
            if huggingface_hub.is_offline_mode() or _status(cause) == 404:
                return None
            raise self._unavailable(file, cause) from None
        except errors.GatedRepoError:
            raise LmloomError("it is gated. Accept its terms, and run `hf auth login`.") from None
        except errors.RevisionNotFoundError:
            raise LmloomError(f'it has no revision "{self._revision}"') from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LmloomError(
                "there is no such folder, and no such model on the hub. "
                "If it is private, run `hf auth login`."
            ) from None
        except Exception as error:
            closed = "client has been closed" in str(error)  # Old clients retry on a closed one.
            if _status(error) or closed or type(error).__module__.startswith("httpx"):
                raise self._unavailable(file, error) from None
            if isinstance(error, OSError):
                raise LmloomError(f"cannot download {file}: {error}") from None
            raise

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise self.lacks(file)

    def lacks(self, files: str) -> LmloomError:
        if self._folder:
            return LmloomError(f"the folder has no {files}")
        if huggingface_hub.is_offline_mode():
            return LmloomError(f"offline mode is on, and the cache has no {files}")
        return LmloomError(f"the hub has no {files} under that name")

    def json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """A file that is not there and not `required` is empty."""
        path = self.require(file) if required else self.find(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (OSError, ValueError, TypeError) as error:
            raise LmloomError(f"{file} is damaged: {error}") from None

    def _download(self, file: str) -> Path | None:
        """The first file settles the commit, so that the cache can answer for the others."""
        revision = self._revision or None
        known = huggingface_hub.try_to_load_from_cache(self._id, file, revision=revision)
        if known is huggingface_hub._CACHED_NO_EXIST:
            return None
        path = Path(huggingface_hub.hf_hub_download(self._id, file, revision=revision))
        self._revision = path.parent.name
        return path

    def _unavailable(self, file: str, error: BaseException) -> LmloomError:
        """The hub has not said whether there is such a file, and the model may depend on it."""
        if status := _status(error):
            answer = _ANSWERS.get(status, "the hub has failed. Try again later.")
            reason = f"{answer} (HTTP {status})"
        else:
            detail = str(error).strip().partition("\n")[0]
            reason = f"the hub cannot be reached ({detail}). Check the network, or use hf:FOLDER."
        if any(self._found.values()):
            reason += " If the cache has all of the model's files, set HF_HUB_OFFLINE=1."
        return LmloomError(f"{file} is not in the cache, and {reason}")


def _status(error: BaseException) -> int:
    return int(getattr(getattr(error, "response", None), "status_code", 0))
