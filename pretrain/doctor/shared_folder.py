"""Where the doctor's runs go with several hosts. Each rank writes a part of a checkpoint, and few hosts share /tmp."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from pretrain.errors import PretrainError
from pretrain.storage.mirror import RemoteFolder
from pretrain.storage.remote import is_url
from pretrain.storage.visibility import existing_parent


def choose_shared_folder(output: str | None) -> str:
    """A new name at the experiment's output, or else in the working folder, which every host has to have."""
    parent = str(output).rstrip("/") if is_url(output) else existing_parent(Path(output or ".").expanduser())
    return f"{parent}/.doctor.{uuid.uuid4().hex}.partial"


def remove_shared_folder(folder: str | None) -> None:
    if folder and is_url(folder):
        with suppress(PretrainError):  # a store that does not answer is a failed check already
            remote = RemoteFolder(folder)
            remote.remove(remote.names())
    elif folder:
        shutil.rmtree(folder, ignore_errors=True)
