"""The Hugging Face hub and its cache. Its client is slow to import, so only functions that use the network do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vk_llm.errors import failing_as
from vkcore import VkcoreError

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_START_BYTES = 1 << 16
_TIMEOUT = 10  # seconds


class HubUnreachable(VkcoreError):
    """The hub gave no answer about the model, so files that are already on disk may do."""


def snapshot_on_disk(name: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        return None


def download(name: str, patterns: list[str], revision: str | None = None, in_subfolders: bool = False) -> Path:
    """Returns the folder of the snapshot."""
    from huggingface_hub import snapshot_download

    with _explaining_failure(name):
        skipped = None if in_subfolders else "*/*"
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=skipped))


def file_names(name: str) -> list[str]:
    from huggingface_hub import errors, model_info

    with _explaining_failure(name):
        try:
            # `list_repo_files` would retry for half a minute when there is no network.
            return [file.rfilename for file in model_info(name, timeout=_TIMEOUT).siblings or ()]
        except errors.RepositoryNotFoundError:
            raise
        except Exception as error:  # the classes of a failed connection differ between versions of the client
            raise errors.LocalEntryNotFoundError(str(error)) from error


def start_of(name: str, file: str) -> bytes | None:
    """The first bytes of a file, or None if they cannot be had. Downloading the file will then say why."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url, headers = hf_hub_url(name, file), build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}"}
    with suppress(Exception), get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response:
        return next(response.raise_for_status().iter_bytes(_START_BYTES))
    return None


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    with failing_as(f"Cannot download {name}", "Check the name, the network and the free disk space."):
        try:
            yield
        except errors.GatedRepoError as error:
            raise VkcoreError(f"{name} is gated. Accept its terms, then run `hf auth login`.") from error
        except errors.RepositoryNotFoundError as error:
            raise VkcoreError(
                f"There is no folder or hub model named {name}. "
                "Check the name; for a private model, run `hf auth login`."
            ) from error
        except errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            cause = f"the hub answered with status {status}" if status else "the hub cannot be reached"
            raise HubUnreachable(
                f"Cannot download {name}: {cause}. Check the name and the network, or give a local folder."
            ) from error
