"""The time and the size of a report of a million logged steps."""

import json
import random
import tempfile
import time
from pathlib import Path

import segue
from segue.tools.report.page import write_report

with tempfile.TemporaryDirectory() as out:
    segue.train("digits", ["length=2", "loggers.console=null"], out=out)
    for name in ("metrics.jsonl", "timings.jsonl"):
        line = json.loads(Path(out, name).read_text().partition("\n")[0])
        noisy = [
            {key: value * random.random() for key, value in line.items() if isinstance(value, float)}
            for _ in range(997)
        ]
        tails = [json.dumps(each)[1:] for each in noisy]
        with Path(out, name).open("w") as file:
            file.writelines(f'{{"stage": "main", "step": {step}, {tails[step % 997]}\n' for step in range(1, 1_000_001))
    began = time.perf_counter()
    page = write_report([out], None)
    print(
        f"A report of a million steps takes {time.perf_counter() - began:.1f} s and {page.stat().st_size / 1e6:.2f} MB"
    )
