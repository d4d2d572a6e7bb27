"""`warm`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vllm_images.cli.launch_options import (
    check_options,
    container_options,
    flags_argument,
    gpus_option,
    model_option,
    quick_option,
    verbose_option,
)
from vllm_images.cli.options import engine_option, target_argument, with_target
from vllm_images.cli.output import print_json, printable
from vllm_images.cli.pick import parsers_option

if TYPE_CHECKING:
    from vllm_images.api.compile_cache import Warmed
    from vllm_images.api.target import Resolved


@click.command("warm")
@target_argument
@flags_argument
@model_option(required=False)
@gpus_option
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.tar.gz",
    help="Write your caches for TARGET there, for colleagues or as a layer.",
)
@click.option(
    "--load",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Take in such a file. It is code that will be run: trust whoever made it.",
)
@parsers_option
@quick_option
@container_options
@check_options
@engine_option()
@with_target
@verbose_option
def warm_command(target: "Resolved", as_json: bool, **options: Any) -> None:
    """Start a model once, so that later starts find its kernels compiled.

    Give the model, GPUs and flags that `serve` will get. Without --model no GPU is needed. On a
    cluster, use `job --mode warm`, and then --save.

    \b
      vllm-images warm cu130 --model Qwen/Qwen3-8B --save qwen.tar.gz
      vllm-images warm cu130 --load qwen.tar.gz
    """
    from vllm_images.api.compile_cache import warm

    if options["model"] is None and (options["flags"] or options["gpus"] or options["quick"]):
        raise click.UsageError("--gpus, --quick and vLLM's flags go with --model.")
    done = warm(target, **options)
    if as_json:
        print_json(json.loads(json.dumps(asdict(done), default=str)))
    else:
        click.echo(printable("\n".join(_lines(done, options["model"] is not None))))


def _lines(done: "Warmed", started: bool) -> Iterator[str]:
    from vllm_images.core.files import human_size

    if done.loaded:
        yield f"Took it in as {done.loaded}. The next start unpacks it, and runs the code in it."
    elif not done.caches:
        yield f"Nothing is kept for {done.target}."
    for cache in done.caches:
        parts = ", ".join(f"{part} {human_size(size)}" for part, size in cache.sizes.items())
        size = human_size(sum(cache.sizes.values()))
        yield f"Kept for {cache.gpu}: {size} in {cache.files} files ({parts})\n  in {cache.folder}"
    if started and done.caches:
        yield f"This start added {human_size(max(done.added, 0))}."
    if done.saved:
        yield f"Saved {done.saved} ({human_size(done.saved.stat().st_size)}). To use it elsewhere:"
        yield "  vllm-images warm TARGET --load FILE"
        yield '  or under [files] in a spec that extends it: "/opt/compile-caches/" = "FILE"'
