"""Tokens a second by `vllm bench`, with the image's settings and with vLLM's own."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.serving import models, sides

_MODELS = {"qwen3": models.DENSE_LAYERS, "fp8-moe": models.MOE_LAYERS}


def tokens_a_second(side: sides.Side, model: Path, prompts: int, log: Path) -> float:
    result = model.with_suffix(".json")
    command = [
        *(*side.command, "bench", "throughput", "--model", str(model), "--load-format", "dummy"),
        *("--dataset-name", "random", "--input-len", "1024", "--output-len", "128"),
        *("--num-prompts", str(prompts), "--disable-detokenize", "--output-json", str(result)),
        "--no-enable-prefix-caching",  # the test tokenizer is so small that prompts repeat
    ]
    with log.open("wb") as output:
        if subprocess.run(command, env=side.env, stdout=output, stderr=output).returncode:
            sys.exit(f"vllm bench failed. Its log is {log}.")
    return float(json.loads(result.read_bytes())["tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=_MODELS, action="append")
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--report", type=Path, default=Path("reports/throughput.json"))
    given = parser.parse_args()
    given.report.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        both = (sides.baseline(work), sides.ours(work))
        for family in given.family or _MODELS:
            models.write_config(family, _MODELS[family], work / family)
            speeds = {}
            for side in both:
                log = given.report.with_suffix(f".{family}-{side.name}.log")
                speeds[side.name] = tokens_a_second(side, work / family, given.prompts, log)
            results[family] = speeds | {"ratio": round(speeds["image"] / speeds["baseline"], 3)}
            print(family, results[family], flush=True)
            given.report.write_text(json.dumps({"schema": 1, **results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
