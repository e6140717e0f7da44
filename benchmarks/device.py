"""Checks and times jax_relax on this machine's accelerator, in under 8 minutes.

It needs JAX, installs nothing and uses no network. Each row runs in a worker process and is written
as it ends, so an error, a crash, a hang or a missing package costs only that row.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import queue
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The share of the time by which each section ends. What one leaves goes to the next.
ENDS = {"kernels": 0.2, "functions": 0.55, "demo": 0.65, "timings": 1.0}
SECONDS, SECONDS_FOR_A_ROW = 450, 90


def serve(connection, rows):
    """A worker's loop. Only workers import JAX, so the parent outlives whatever happens to it."""
    sys.path.insert(0, str(ROOT))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    while True:
        function, arguments = connection.recv()
        try:
            answer = {
                "status": "ok",
                **getattr(importlib.import_module(rows), function)(*arguments),
            }
        except ImportError as error:
            answer = {"status": "skipped", "note": str(error)}
        except Exception as error:
            note = f"{type(error).__name__}: {error}"
            answer = {"status": "failed", "note": note, "traceback": traceback.format_exc()}
        connection.send(answer)


class Worker:
    """A process that calls the functions of the module `rows`, and is replaced after a failure."""

    def __init__(self, rows="benchmarks.device_rows"):
        self.rows, self.process = rows, None

    def ask(self, seconds, function, *arguments):
        if seconds <= 0:
            return {"status": "skipped", "note": "No time was left."}
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs, self.rows), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send((function, arguments))
            if self.connection.poll(seconds):
                answer = self.connection.recv()
            else:
                answer = {"status": "unfinished", "note": f"Stopped after {seconds:.0f} s."}
        except (EOFError, OSError):
            answer = {"status": "failed", "note": "The worker process crashed."}
        # After an error on a GPU, every later call in that process may fail too.
        if answer["status"] in ("failed", "unfinished"):
            self.stop()
        return answer

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join(5)
            self.process = None


class Results:
    """`results.jsonl` has everything, and `results.txt` has a line for each row."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.full, self.short = folder / "results.jsonl", folder / "results.txt"
        self.counts, self.lock = Counter(), threading.Lock()
        self.full.write_text("")
        self.short.write_text("")

    def add(self, section, name, answer):
        note = answer.get("note", "").partition("\n")[0][:300]
        line = f"{answer['status']:<10} {section:<9} {name}: {note}"
        with self.lock, self.full.open("a") as full, self.short.open("a") as short:
            print(json.dumps({"section": section, "name": name, **answer}), file=full)
            print(line, file=short)
            print(line, flush=True)
            self.counts[answer["status"]] += 1


def run_section(section, names, workers, deadline, small, results):
    idle = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_row(name):
        worker, start = idle.get(), time.monotonic()
        answer = worker.ask(min(SECONDS_FOR_A_ROW, deadline - start), "run", section, name, small)
        results.add(section, name, answer | {"seconds": round(time.monotonic() - start, 1)})
        idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(run_row, names))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    folder = Path(os.environ.get("OUT", "device-results"))
    parser.add_argument("--out", type=Path, default=folder, help="by default $OUT, if that is set")
    parser.add_argument("--only", nargs="+", choices=ENDS, default=list(ENDS))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--small", action="store_true", help="a few small rows of each section")
    args = parser.parse_args()

    start, results, workers = time.monotonic(), Results(args.out), [Worker()]
    machine = workers[0].ask(min(SECONDS_FOR_A_ROW, args.seconds), "describe", args.small)
    names = machine.pop("rows", None)
    results.add("machine", "versions", machine)
    if names is None:
        return 1
    # The checks are mostly compilation. Several processes can share a GPU, and not a TPU.
    if machine["backend"] == "gpu":
        workers += [Worker() for _ in range(min(machine["workers"], os.cpu_count() // 2) - 1)]
    sections = [section for section in ENDS if section in args.only]
    for section in sections:
        if section in ("demo", "timings"):
            while len(workers) > 1:
                workers.pop().stop()
        deadline = start + args.seconds * ENDS[section] / ENDS[sections[-1]]
        run_section(section, names[section], workers, deadline, args.small, results)
    for worker in workers:
        worker.stop()
    print(f"{dict(results.counts)} in {time.monotonic() - start:.0f} s; written to {args.out}")
    return int(results.counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
