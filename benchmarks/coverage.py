"""Run `summary`, `train` and `infer` over whole libraries of models, and list what fails.

    python3 dev python benchmarks/coverage.py --data ../shared [SET ...]

Each model's outcome is added to the results file at once, and a second run does only those that are missing.
"""

import argparse
import gc
import json
import os
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import llmmem
from coverage_sets import SETS, Case, cases_of


class OutOfTime(BaseException):
    """Not an Exception, which llmmem would report as the model's own failure."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def attempt(case: Case, scratch: Path) -> dict:
    notes = set()
    try:
        for job, result in case.results(scratch):
            if result.failure or getattr(result, "verdict", None) == "unknown":
                return {"status": "failed", "reason": f"{job}: {result.failure and result.failure.error}"}
            notes |= {sentence for sentence in result.assumptions if "vision tower does not run" in sentence}
    except Exception as error:
        if isinstance(error, llmmem.InputError) and "--trust_remote_code" in str(error):
            return {"status": "excluded", "reason": "needs remote code"}
        return {"status": "failed", "reason": llmmem.one_line(error).replace(f"{scratch}/", "")}
    return {"status": "passed", "reason": " ".join(sorted(notes))}


def judge(case: Case, scratch: Path) -> dict:
    """A failure counts unless transformers fails too, even with the config's missing sizes filled in."""
    outcome = attempt(case, scratch)
    if outcome["status"] != "failed" or not case.architecture:
        return outcome
    from coverage_library import obstacle, unset_fields

    if (fields := unset_fields(case.name)) and not obstacle(case.name, case.architecture, fields):
        return attempt(replace(case, fields=fields), scratch) | {"filled": fields}
    reason = obstacle(case.name, case.architecture, {})
    return {"status": "excluded", "reason": reason} if reason else outcome


def report(name: str, rows: list[dict]) -> None:
    counts = Counter(row["status"] for row in rows)
    tried = counts["passed"] + counts["failed"]
    print(
        f"{name}: {counts['passed']} of {tried} ({counts['passed'] / max(tried, 1):.1%}), {counts['excluded']} "
        f"excluded, {sum('filled' in row for row in rows)} filled in, {sum(row['seconds'] for row in rows):.0f} s"
    )
    for row in sorted(rows, key=lambda row: row["status"]):
        if row["reason"]:
            print(f"  {row['status']:9}{row['name']:28}{row['reason'][:160]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", default=SETS, help=f"any of {', '.join(SETS)} (default: all)")
    parser.add_argument("--data", type=Path, help="the reference folder, which holds configs/models")
    parser.add_argument("--results", type=Path, default=Path(tempfile.gettempdir(), "llmmem-coverage.jsonl"))
    parser.add_argument("--timeout", type=float, default=120, help="CPU seconds for each model")
    parser.add_argument("--retry", action="store_true", help="run again those that did not pass")
    options = parser.parse_args()
    if unknown := set(options.sets) - set(SETS):
        parser.error(f"there is no set called {min(unknown)}")
    if "configs" in options.sets and not options.data:
        parser.error("the set configs needs --data")
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    done = {(row["set"], row["name"]): row for row in map(json.loads, lines)}
    gc.set_threshold(100_000)
    with tempfile.TemporaryDirectory() as scratch, options.results.open("a") as results:
        os.environ |= {"LLMMEM_CACHE_DIR": str(Path(scratch, ".cache")), "HF_HUB_OFFLINE": "1"}
        for name in options.sets:
            cases = cases_of(name, options.data)
            for case in cases:
                if (row := done.get((name, case.name))) and (row["status"] == "passed" or not options.retry):
                    continue
                start = time.process_time()
                try:
                    with time_limit(options.timeout):
                        row = judge(case, Path(scratch))
                except OutOfTime:
                    row = {"status": "failed", "reason": f"took over {options.timeout:.0f} s"}
                row |= {"set": name, "name": case.name, "seconds": round(time.process_time() - start, 1)}
                done[name, case.name] = row
                print(json.dumps(row), file=results, flush=True)
            report(name, [done[name, case.name] for case in cases])


if __name__ == "__main__":
    main()
