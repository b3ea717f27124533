"""The entry point: a script for the `deepspeed` launcher, `python -m pretrain` and the `pretrain` command.

deepspeed --hostfile hosts pretrain/main.py --config run.yaml
"""

import gc
import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__" and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # else our modules would hide others of their names

from pretrain.cluster.rank_status import is_supervised, note_end, note_start
from pretrain.commands import dispatch
from pretrain.errors import INTERRUPTED, PretrainError, redact
from pretrain.training.stop_requests import stop_signals

_SECONDS_FOR_FIRST_RANK = 5


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and give its exit status."""
    end = arguments.index("--") if "--" in arguments else len(arguments)  # what follows is another program's
    own = [word for word in arguments[:end] if not word.startswith(("--local_rank=", "--local-rank="))]
    try:
        return dispatch([*own, *arguments[end:]])
    except PretrainError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0" and not is_supervised():
            # The first rank mostly has the same to say, and a launcher ends all ranks as soon as one fails.
            try:
                time.sleep(_SECONDS_FOR_FIRST_RANK)
            except KeyboardInterrupt:
                return error.exit_status
        _complain(f"Error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return INTERRUPTED


def _complain(text: str) -> None:
    with suppress(OSError):  # after a hang-up there is no terminal, and the exit status is all that is left
        print(text, file=sys.stderr)


def run() -> None:
    # Until the loop takes them over there is nothing to save, so these act like Ctrl-C.
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack the letters of a path
    gc.set_threshold(100_000)  # at the usual 700, a quarter of the imports' time goes to collecting
    note_start()
    status = 1
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `pretrain report | head`. Python would fail on it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # noqa: BLE001
        _complain(redact(traceback.format_exc()).rstrip())
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)  # a late one must not change the status
    note_end(status)
    if status and "torch" in sys.modules:
        # An orderly exit would wait for threads and groups whose other ranks may be gone.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    if distributed := sys.modules.get("pretrain.distributed"):
        distributed.leave()
    sys.exit(status)


if __name__ == "__main__":
    run()
