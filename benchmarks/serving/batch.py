"""Tokens a second on the same requests: a batch's runner, `LLM.generate` and `vllm run-batch`.

Each is timed from when its engine is ready until it has the last answer. All three get the same
flags, and otherwise keep their own defaults.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.serving.models import DENSE_LAYERS
from probe.answers import TINY_MODELS
from probe.families import FAMILIES, Family
from probe.samples import write_model
from vllm_images.node.batch import requests as staged
from vllm_images.node.batch.output import Output
from vllm_images.node.batch.runner import Plan, Runner
from vllm_images.node.batch.server import Server, serve
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.quick import without_compilation

_QWEN3_8B = FAMILIES["qwen3"].config | {"num_hidden_layers": DENSE_LAYERS}
_SMOLLM2_135M = FAMILIES["qwen3"].config | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# Each with its number of requests, and the length of a prompt and of an answer.
_MODELS = {"8B": (_QWEN3_8B, 3000, 128), "135M": (_SMOLLM2_135M, 6000, 64)}


class Trial(NamedTuple):
    model: Path
    settings: dict[str, Any]
    """As arguments of `LLM`."""
    requests: list[dict[str, Any]]
    folder: Path
    runner_flags: Sequence[str]

    @property
    def flags(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.settings.items()
        ]

    @property
    def lines(self) -> list[bytes]:
        return [json.dumps(request).encode() + b"\n" for request in self.requests]


def write_random_model(config: dict[str, Any], folder: Path) -> None:
    """With a word for each token, since turning tokens into text is part of the work."""
    write_model(Family(config | {"max_position_embeddings": 4096}), folder)
    shutil.copy(Path(TINY_MODELS["dense"], "chat_template.jinja"), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    unused = set(range(config["vocab_size"])) - set(vocabulary.values())
    vocabulary |= {f"\u0120w{number}": number for number in sorted(unused)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def random_requests(count: int, length: int) -> list[dict[str, Any]]:
    """A letter is about a token."""
    chance, settings = random.Random(0), {"temperature": 0, "ignore_eos": True}
    texts = ("".join(chance.choices(string.ascii_uppercase, k=length)) for _ in range(count))
    return [
        {
            "custom_id": str(number),
            "method": "POST",
            "url": staged.CHAT,
            "body": {"messages": [{"role": "user", "content": text}], "max_tokens": length}
            | settings,
        }
        for number, text in enumerate(texts)
    ]


def _tokens_in(answers: Path) -> int:
    lines = map(json.loads, answers.read_bytes().splitlines())
    return sum(line["response"]["body"]["usage"]["total_tokens"] for line in lines)


def runner(trial: Trial) -> tuple[int, float]:
    count = staged.write_lines(trial.folder, trial.lines)
    requests = staged.write_header(trial.folder, count, None, staged.Layout("openai", [], {}))
    device = "cpu" if os.environ.get("VLLM_IMAGES_CPU") else "cuda"
    plan = Plan(str(trial.folder), requests.digest, "", device, {}, [], {}, {})
    output, seconds = trial.folder / "answers.jsonl", []

    @contextlib.asynccontextmanager
    async def timed(command: Sequence[str], check: Callable[[], None]) -> AsyncIterator[Server]:
        async with serve(command, check) as server:
            began = time.monotonic()
            yield server
            seconds.append(time.monotonic() - began)

    command = ["vllm", "serve", str(trial.model), *trial.flags, *trial.runner_flags]
    assert (
        Runner(plan, Output(output), trial.folder / "progress", (0, 1), command, timed).run() == 0
    )
    return _tokens_in(output), seconds[0]


def generate(trial: Trial) -> tuple[int, float]:
    from vllm import LLM, SamplingParams

    llm, bodies = LLM(str(trial.model), **trial.settings), [r["body"] for r in trial.requests]
    template = llm.get_tokenizer().apply_chat_template
    prompts = [template(b["messages"], tokenize=False, add_generation_prompt=True) for b in bodies]
    sampling = SamplingParams(**{k: value for k, value in bodies[0].items() if k != "messages"})
    began = time.monotonic()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.monotonic() - began
    return sum(len(r.prompt_token_ids) + len(r.outputs[0].token_ids) for r in results), seconds


def run_batch(trial: Trial) -> tuple[int, float]:
    source, output, began = trial.folder / "in.jsonl", trial.folder / "answers.jsonl", 0.0
    source.write_bytes(b"".join(trial.lines))
    files = ["--input-file", str(source), "--output-file", str(output)]
    command = ["vllm", "run-batch", "--model", str(trial.model), *files, *trial.flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        for line in process.stdout:
            sys.stdout.buffer.write(line)
            if not began and b"Running batch" in line:  # its progress bar
                began = time.time()
    assert began
    return _tokens_in(output), output.stat().st_mtime - began


_SIDES = {"runner": runner, "generate": generate, "run-batch": run_batch}


def _in_child(side: str, trial: Trial, log: Path) -> None:
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    (trial.folder / "result.json").write_text(json.dumps(_SIDES[side](trial)))


def measure(side: str, trial: Trial, log: Path) -> dict[str, float]:
    """In a process of its own, which frees the GPU when it ends."""
    trial.folder.mkdir()
    began = time.monotonic()
    child = multiprocessing.get_context("spawn").Process(target=_in_child, args=(side, trial, log))
    child.start()
    child.join()
    if not (trial.folder / "result.json").exists():
        sys.exit(f"{side} failed. Its log is {log}.")
    tokens, seconds = json.loads((trial.folder / "result.json").read_bytes())
    whole = {"seconds": round(seconds, 2), "with_start": round(time.monotonic() - began, 1)}
    return {"tokens": tokens, **whole, "tokens_a_second": round(tokens / seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=_MODELS, action="append", help="by default both")
    parser.add_argument("--model", type=Path, help="a folder, in place of the random models")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--length", type=int, help="of each prompt and each answer")
    parser.add_argument("--compiled", action="store_true", help="and not as with --quick")
    parser.add_argument("--report", type=Path, default=Path("reports/batch.json"))
    parser.add_argument("flags", nargs="*", help="for the runner's server alone, after --")
    given = parser.parse_args()
    given.report.parent.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    settings: dict[str, Any] = {}
    if not given.compiled:  # six starts with compilation would take longer than the measurements
        quick, env = without_compilation(Arguments(), metadata.version("vllm"))
        settings["compilation_config"] = quick.mapping("--compilation-config")
        os.environ.update(env)
    settings |= {} if given.model else {"load_format": "dummy"}
    results = {}
    for name in [given.model.name] if given.model else given.size or _MODELS:
        config, count, length = _MODELS.get(name, _MODELS["135M"])
        requests = random_requests(given.requests or count, given.length or length)
        with tempfile.TemporaryDirectory() as scratch:
            model, sides = given.model or Path(scratch, "model"), {}
            if not given.model:
                write_random_model(config, model)
            for side in _SIDES:
                trial = Trial(model, settings, requests, Path(scratch, side), given.flags)
                sides[side] = measure(side, trial, given.report.with_suffix(f".{name}-{side}.log"))
                print(name, side, sides[side], flush=True)
        speeds = {side: found["tokens_a_second"] for side, found in sides.items()}
        ratios = {side: round(speeds["runner"] / speed, 3) for side, speed in speeds.items()}
        results[name] = {"requests": len(requests), **sides, "runner_against": ratios}
        print(name, "the runner against each:", ratios, flush=True)
        given.report.write_text(json.dumps({"schema": 1, **results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
