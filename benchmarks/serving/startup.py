"""The time to a first token and its phases, in the image and in a plain install.

It also takes the speed of each kind of server, since that costs no further start.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.serving import models, sides
from benchmarks.serving.server import ratios, running

_PROMPT = [list(range(10, 42))]
# Each start of the image, with the baseline's start that it is compared with.
_PAIRS = {"first": "first", "second": "second", "warmed": "first", "quick": "first"}
_STARTS = ("baseline-first", "baseline-second", *(f"image-{turn}" for turn in _PAIRS))


def start(
    side: sides.Side, arguments: list[str], log: Path, until: str | None, with_speeds: bool
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with running(side, arguments, log, until) as server:
        if not until:
            server.phases.end()
            server.complete(_PROMPT, 1, temperature=0.6, top_k=20, top_p=0.95)  # as Qwen3 asks
            server.phases.end("first token")
            found["tokens"] = server.complete(_PROMPT, 32, temperature=0)
            found |= {"speeds": server.speeds()} if with_speeds else {}
        phases = dict(server.phases.seconds)
    return {"seconds": round(sum(phases.values()), 1), "phases": phases, **found}


def compare(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for turn, other in _PAIRS.items():
        ours, theirs = runs.get(f"image-{turn}"), runs.get(f"baseline-{other}")
        if ours and theirs:
            found[f"{turn}, times sooner"] = round(theirs["seconds"] / ours["seconds"], 2)
        if ours and "speeds" in ours and (usual := runs.get("baseline-second")):
            found[f"{turn}, times the speed"] = ratios(ours["speeds"], usual["speeds"])
    tokens = [
        run["tokens"] for name, run in runs.items() if "tokens" in run and "quick" not in name
    ]
    if len(tokens) > 1:
        found["compiled starts give the same tokens"] = all(one == tokens[0] for one in tokens)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder; by default a random Qwen3-8B")
    parser.add_argument("--until", metavar="PHASE", help="stop there, as without a GPU")
    parser.add_argument("--skip", choices=_STARTS, action="append", default=[])
    parser.add_argument("--page-cache", action="store_true", help="evict no file before a start")
    parser.add_argument("--report", type=Path, default=Path("reports/startup.json"))
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    given = parser.parse_args()
    given.report.parent.mkdir(parents=True, exist_ok=True)
    runs: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        ours, baseline = sides.ours(work), sides.without_bytecode(sides.baseline(work))
        model = given.model or work / "8B"
        if not given.model:
            models.write_dense(models.DENSE_LAYERS, model)
        for name in (name for name in _STARTS if name not in given.skip):
            side, turn = baseline if name.startswith("baseline") else ours, name.partition("-")[2]
            if turn == "warmed":
                sides.move_to_fresh_node(side)
            if turn == "quick":
                for folder in (side.cache, work / "site"):
                    shutil.rmtree(folder, ignore_errors=True)
                side = sides.quick(side)
            if turn != "second" and not given.page_cache:
                sides.evict(model, work)
            log, words = given.report.with_suffix(f".{name}.log"), [str(model), *given.flags]
            run = runs[name] = start(side, words, log, given.until, turn in ("second", "quick"))
            print(name, run["seconds"], run["phases"], run.get("speeds", ""), flush=True)
            report = {"schema": 1, **compare(runs), "runs": runs}
            given.report.write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(compare(runs)))


if __name__ == "__main__":
    main()
