"""Compares a device with the interpreter on random programs, and keeps and shrinks those that fail.

python scripts/fuzz.py --device cpu --count 20000 --jobs 8

With `--device passes` it runs passes by name in a random order, and interprets the module before and after.
With `--device drafts` it compares the bits that a draft gives on the CPU with those of the final code.
With `--formulas` each program is many short, exact formulas on edge values.
"""

import argparse
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["HLOX_CACHE"] = "off"

from support import fuzz
from support.fuzz.reach import reach
from support.fuzz.shrink import shrink

SECONDS_FOR_ONE = 120


def comparison(seed: int, device: str) -> tuple[Callable[[fuzz.Case, str], str | None], str]:
    """The function that checks a case, and its second argument."""
    if device == "passes":
        return fuzz.mismatch_after, fuzz.shuffled_passes(seed)
    return (fuzz.mismatch_of_draft, "cpu") if device == "drafts" else (fuzz.mismatch, device)


def generate(seed: int, options: argparse.Namespace) -> fuzz.Case:
    return fuzz.generate_formulas(seed) if options.formulas else fuzz.generate(seed, options.largest)


def check(seed: int, options: argparse.Namespace) -> str | None:
    faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
    try:
        mismatch, subject = comparison(seed, options.device)
        return mismatch(generate(seed, options), subject)
    except Exception as error:
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {str(error)[:300]}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def work(seeds: range, options: argparse.Namespace) -> int:
    """Checks the seeds in a process of their own, so that a crash costs one program. Counts the failures."""
    failures, pool = 0, ProcessPoolExecutor(1, get_context("spawn"))
    for seed in seeds:
        try:
            problem = pool.submit(check, seed, options).result()
        except BrokenProcessPool:
            problem, pool = "the process crashed or hung", ProcessPoolExecutor(1, get_context("spawn"))
        if problem:
            failures += 1
            print(f"seed {seed}: {problem}", flush=True)
            try:
                keep(seed, options)
            except Exception as error:  # The other seeds are still worth running.
                print(f"seed {seed}: not shrunk: {type(error).__name__}: {error}", flush=True)
    pool.shutdown()
    return failures


def keep(seed: int, options: argparse.Namespace) -> None:
    case = generate(seed, options)
    options.keep.mkdir(parents=True, exist_ok=True)
    (options.keep / f"{seed}.hlo").write_text(case.text)
    np.savez(options.keep / f"{seed}.npz", *case.arguments)
    mismatch, subject = comparison(seed, options.device)
    if options.shrink and (small := shrink(case, subject, options.shrink, mismatch)):
        path = options.keep / f"{seed}.small.hlo"
        small.save(path, inputs=path.with_suffix(".npz"))
        print(
            f"seed {seed}: {path} has {small.instructions} instructions; {subject} {case.options}", flush=True
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--largest", type=int, default=300_000, help="roughly the most elements in an array")
    parser.add_argument("--formulas", action="store_true", help="only short formulas on edge values")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="where failing programs go")
    parser.add_argument("--shrink", type=float, default=60, help="seconds to spend on shrinking each")
    parser.add_argument("--reach", action="store_true", help="only count what each pass and rule changes")
    options = parser.parse_args()
    if options.reach:
        for name, programs in reach(range(options.first, options.first + options.count)).most_common():
            print(f"{programs:6} {name}")
        return 0
    shares = [
        range(options.first + n, options.first + options.count, options.jobs) for n in range(options.jobs)
    ]
    with ThreadPoolExecutor(options.jobs) as threads:
        failures = sum(threads.map(lambda seeds: work(seeds, options), shares))
    print(f"{options.count} programs on {options.device}, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
