"""`make gpu`: the CUDA tests, `pretrain doctor --train` and the GPU benchmark, without the network.

Each part has a time limit. It rewrites PART.json after each result, so that a failure keeps the earlier results.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.common import describe_machine
from benchmarks.limited import Ended, run_python
from benchmarks.workloads import WORKLOADS, write_synthetic_inputs
from pretrain.errors import brief
from pretrain.storage.atomic import write_json

ROOT = Path(__file__).parents[1]
# Together with the imports and the clean-up, this keeps a part under ten minutes.
SECONDS = 520

Result = dict[str, Any]
"""Has at least `name` and `ok`."""


@dataclass(frozen=True)
class Session:
    """The temporary folder and the deadline of one part."""

    scratch: Path
    deadline: float
    is_rehearsal: bool

    def python(self, *arguments: str) -> Ended:
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(self.scratch)}
        return run_python(arguments, self.deadline, variables, ROOT)


def run_tests(selection: str, session: Session, folder: Path = ROOT / "tests") -> Iterator[Result]:
    # Only these files are imported, since the others need packages that a GPU machine may lack.
    files = [str(file) for file in sorted(folder.rglob("test_*.py")) if "mark.gpu" in file.read_text()]
    report = session.scratch / "tests.xml"
    options = ["-m", "gpu", "-k", selection, "-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    ended = session.python("-m", "pytest", *options, *files)
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if "name" in case.attrib:  # a test that was interrupted has none
            # A skipped test counts as failed, because it has checked nothing.
            faults = [f"{child.tag}: {child.text}" for child in case if child.tag in ("failure", "error", "skipped")]
            result = {"name": f"{case.get('classname')}.{case.get('name')}", "ok": not faults}
            yield result | ({"error": "\n".join(faults)[-4000:]} if faults else {})
    if ended.status != 0:
        yield _failure("pytest", ended)


def run_doctor(session: Session) -> Iterator[Result]:
    device = "cpu" if session.is_rehearsal else "cuda"
    ended = session.python("-m", "pretrain", "doctor", "--train", "--json", f"--device={device}")
    checks = json.loads(ended.stdout)["checks"] if ended.stdout else []
    yield from ({"name": check["check"], **check} for check in checks)
    if ended.status != 0 and (ended.status is None or not checks):
        yield _failure("doctor", ended)


def run_benchmark(workload: str, contenders: Sequence[str], session: Session) -> Iterator[Result]:
    from benchmarks.throughput import work_per_token

    name, inputs = f"{'tiny' if session.is_rehearsal else 'gpu'}-{workload}", session.scratch
    work = replace(WORKLOADS[name], tokenizer=str(inputs))
    write_synthetic_inputs(work, inputs)
    lengths = list(map(len, work.rows(inputs)))
    for contender in contenders:
        options = [f"--corpus={inputs}", f"--tokenizer={inputs}", "--worker", contender, name]
        ended = session.python("-m", "benchmarks.throughput", *options)
        if ended.status != 0:
            yield _failure(contender, ended)
            continue
        measured = json.loads(ended.stdout.splitlines()[-1])
        yield {
            "name": contender,
            "ok": True,
            "workload": str(work),
            "tokens_per_second": measured["speed"],
            "mfu": measured["speed"] * work_per_token(contender, work, lengths) / measured["peak"],
            "matmul_peak_flops": measured["peak"],
            "peak_memory_gib": measured["memory"],
        }


def run_attention(session: Session) -> Iterator[Result]:
    ended = session.python("-m", "benchmarks.attention")
    yield (
        {"name": "attention", "ok": True, "finding": ended.stdout}
        if ended.status == 0
        else _failure("attention", ended)
    )


def _failure(name: str, ended: Ended) -> Result:
    return {"name": name, "ok": False, "error": ended.cause}


_EAGER = ("pretrain", "plain-loop", "trainer-tuned", "trainer")
_COMPILED = ("pretrain-compiled", "trainer-compiled")

PARTS: dict[str, Callable[[Session], Iterator[Result]]] = {
    "doctor": run_doctor,
    "tests": partial(run_tests, "not compiled and not modernbert"),
    "tests-modernbert": partial(run_tests, "not compiled and modernbert"),
    "tests-compiled": partial(run_tests, "compiled"),
    "attention": run_attention,
    "modernbert": partial(run_benchmark, "modernbert", _EAGER),
    "large": partial(run_benchmark, "large", _EAGER),
    "modernbert-compiled": partial(run_benchmark, "modernbert", _COMPILED),
    "large-compiled": partial(run_benchmark, "large", _COMPILED),
}


def run_part(name: str, folder: Path, seconds: float, is_rehearsal: bool) -> bool:
    began, results = time.monotonic(), list[Result]()
    record = {"part": name, "machine": describe_machine(), "rehearsal": is_rehearsal}

    def save(is_finished: bool) -> bool:
        ok = is_finished and bool(results) and all(result["ok"] for result in results)
        state = {"ok": ok, "finished": is_finished, "seconds": time.monotonic() - began, "results": results}
        write_json(folder / f"{name}.json", record | state)
        return ok

    def add(result: Result) -> None:
        results.append(result)
        save(is_finished=False)
        detail = result.get("error") or result.get("finding") or ""
        detail = f"{result['tokens_per_second']:,.0f} tokens/s" if "tokens_per_second" in result else detail
        print(f"  {'ok' if result['ok'] else 'FAILED':<7}{result['name']}  {detail}".rstrip(), flush=True)

    print(name, flush=True)
    save(is_finished=False)  # replaces the file of an earlier run, which could be mistaken for this one's
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        try:
            for result in PARTS[name](Session(Path(scratch), began + seconds, is_rehearsal)):
                add(result)
        except Exception as error:  # noqa: BLE001 (the other parts still run)
            add({"name": name, "ok": False, "error": f"{type(error).__name__}: {brief(error)}"})
    return save(is_finished=True)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--results", type=Path, default=Path("runs/gpu"), help="The folder for the JSON files.")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="Each part's time limit.")
    parser.add_argument("--rehearse", action="store_true", help="Need no GPU, and shrink the benchmark's workloads.")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is not a part. Choose from: {', '.join(PARTS)}.")
    if not options.rehearse and not torch.cuda.is_available():
        print(
            f"Error: torch {torch.__version__} of {sys.executable} sees no GPU, so nothing was tested.\n"
            "Check the driver and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch.",
            file=sys.stderr,
        )
        return 2
    try:
        options.results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.results}: {error.strerror}")
    parts = options.parts or PARTS
    failed = [part for part in parts if not run_part(part, options.results, options.seconds, options.rehearse)]
    print(f"Not passed: {', '.join(failed)}." if failed else "All passed.", f"The results are in {options.results}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
