"""Keep each finished run in a file of its own."""

import hashlib
import json
from pathlib import Path

from examples.paper import protocol
from examples.paper.methods import METHODS
from examples.paper.training import Job, Run


def path(out: Path, job: Job) -> Path:
    """Where the run belongs. A change to any of its settings changes the name."""
    method = METHODS[job.method]
    settings = method.call, job.max_iters, protocol.GTOL, protocol.WEIGHT_LIMIT
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
    name = f"{method.factory.__name__}-{digest}-start{job.start}.json"
    return out / "runs" / f"problem{job.problem}" / name


def save(out: Path, job: Job, run: Run) -> None:
    final = path(out, job)
    final.parent.mkdir(parents=True, exist_ok=True)
    # Renaming is atomic, so an interruption cannot leave half a run.
    partial = final.with_suffix(".partial")
    partial.write_text(json.dumps(run._asdict()))
    partial.replace(final)


def load(out: Path, job: Job) -> Run:
    return Run(**json.loads(path(out, job).read_text()))
