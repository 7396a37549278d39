"""The raw results of `time_to_error`, and their JSON form."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from examples.benchmarks.measure import Curve
from examples.benchmarks.methods import PEERS


@dataclass
class Record:
    """One problem: for each method, a curve from each start."""

    size: int
    held_out: bool
    budget: float
    curves: dict[str, list[Curve]]

    def peers(self, gradient_only: bool = False) -> dict[str, list[Curve]]:
        return {
            name: curves
            for name, curves in self.curves.items()
            if name in PEERS and not (gradient_only and PEERS[name].needs_jacobian)
        }


def save(path: Path, records: dict[str, Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({name: asdict(r) for name, r in records.items()}))


def load(path: Path) -> dict[str, Record]:
    records = {name: Record(**r) for name, r in json.loads(path.read_text()).items()}
    for record in records.values():
        for name, curves in record.curves.items():
            record.curves[name] = [Curve(*curve) for curve in curves]
    return records
