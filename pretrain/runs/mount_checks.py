"""Checking, before any long work, that a job's hosts share the output folder and that locks hold between them."""

from contextlib import ExitStack
from pathlib import Path

from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.storage.atomic import unfinished_name, writing
from pretrain.storage.cache import Cache
from pretrain.storage.locks import MOUNT_REMEDY, take_lock
from pretrain.storage.visibility import appears, existing_parent, exists


def check_output_mount(output: Path, ranks: Ranks) -> None:
    _probe(output, ranks, "output", "Or use a URL such as s3://bucket/run.", must_be_shared=True)


def check_cache_mount(setting: str | None, ranks: Ranks) -> None:
    """The cache need not be shared. If it is, its locks must hold."""
    _probe(Cache(setting).folder, ranks, "data.cache", "Or put it on each host's own disk.", must_be_shared=False)


def output_not_shared(output: object, ranks: Ranks) -> UserError:
    return UserError(
        f"output: {output} is not the folder that {ranks.name([0])} has.",
        "Use a file system that all hosts share, or one URL such as s3://bucket/run.",
    )


def _probe(folder: Path, ranks: Ranks, key: str, alternative: str, must_be_shared: bool) -> None:
    """The main rank locks a new file, in the nearest folder that exists. A rank of each other host then tries it."""
    if len(set(ranks.hosts)) == 1:
        return
    folders = [folder.absolute(), *folder.absolute().parents]
    with ExitStack() as held:
        locked = None
        with ranks.together():
            if ranks.is_main:
                locked = _lock_new_file(folders, held, must_be_shared)
        locked = ranks.gather(locked)[0]
        with ranks.together():
            if locked and ranks.is_first_on_host and not ranks.is_main:
                probe = folders[min(locked[0], len(folders) - 1)] / locked[1]
                is_shared = appears(probe.parent, probe.exists) if must_be_shared else exists(probe)
                if must_be_shared and not is_shared:
                    raise output_not_shared(folder, ranks)
                if is_shared and (lock := take_lock(probe)):
                    lock.release()
                    problem = f"{key}: the locks of {folder} do not hold across hosts."
                    raise UserError(problem, f"{MOUNT_REMEDY} {alternative}")


def _lock_new_file(folders: list[Path], held: ExitStack, must_be_writable: bool) -> tuple[int, str] | None:
    """Gives the index of the folder that holds the file, and the file's name."""
    parent = existing_parent(folders[0])
    probe = unfinished_name(parent / "probe")
    try:
        with writing(folders[0]):
            probe.touch()
    except UserError:
        if must_be_writable:
            raise
        return None  # a read-only cache needs no locks
    held.callback(probe.unlink, missing_ok=True)
    if lock := take_lock(probe):
        held.callback(lock.release)
    return folders.index(parent), probe.name
