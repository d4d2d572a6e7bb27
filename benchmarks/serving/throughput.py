"""Tokens a second at several loads: with vLLM's defaults, with the image's, and with --quick."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.serving import models, sides
from benchmarks.serving.server import ratios, running

_MODELS = {"qwen3": models.DENSE_LAYERS, "qwen3-moe": models.MOE_LAYERS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=_MODELS, action="append", help="by default both")
    parser.add_argument("--report", type=Path, default=Path("reports/throughput.json"))
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    given = parser.parse_args()
    given.report.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        baseline, ours = sides.baseline(work), sides.ours(work)
        for family in given.family or _MODELS:
            models.write_config(family, _MODELS[family], work / family)
            words, speeds = [str(work / family), "--load-format", "dummy", *given.flags], {}
            for side in (baseline, ours, sides.quick(ours)):
                log = given.report.with_suffix(f".{family}-{side.name}.log")
                with running(side, words, log) as server:
                    speeds[side.name] = server.speeds()
                print(family, side.name, speeds[side.name], flush=True)
            compared = {name: ratios(found, speeds["baseline"]) for name, found in speeds.items()}
            results[family] = {"tokens_a_second": speeds, "against_the_baseline": compared}
            given.report.write_text(json.dumps({"schema": 1, **results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
