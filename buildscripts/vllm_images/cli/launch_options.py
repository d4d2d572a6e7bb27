"""The options of the commands that start vLLM, each with the name of the API's argument."""

import functools
from collections.abc import Callable
from typing import Any

import click

from vllm_images.cli.output import Command
from vllm_images.cli.pick import host_options, parsers_option


def _parse_env(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str | None]:
    from vllm_images.serving.container import parse_env  # slow to import

    return dict(map(parse_env, texts))


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator for several, which --help lists in this order."""
    return lambda command: functools.reduce(lambda c, option: option(c), options[::-1], command)


def verbose_option(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that is under `with_target`."""

    @click.option("--verbose", is_flag=True, help="Also show the notes that need no action.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **arguments: Any) -> None:
        arguments["target"].workspace.progress.verbose = verbose
        command(**arguments)

    return wrapper


container_options = together(
    click.option(
        "--bind", "binds", multiple=True, metavar="SRC[:DEST][:ro]", help="Mount a folder or file."
    ),
    click.option(
        "--env",
        multiple=True,
        callback=_parse_env,
        metavar="NAME[=VALUE]",
        help="Set a variable, or pass on yours. Secrets go by NAME alone.",
    ),
)
cpu_option = click.option(
    "--cpu", is_flag=True, help="Run vLLM on the CPU, which suits small models only."
)
quick_option = click.option(
    "--quick",
    is_flag=True,
    help="Use CUDA graphs without compilation: a sooner start, and a little less speed.",
)
replicas_option = click.option(
    "--replicas",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Run N replicas behind one address, with vLLM's data parallelism.",
)
flags_argument = click.argument("flags", nargs=-1, metavar="[-- VLLM_FLAGS...]")
gpus_option = click.option("--gpus", type=click.IntRange(1, 64), metavar="N", help="Use N GPUs.")
check_options = together(
    host_options,
    click.option(
        "--no-check", "check", is_flag=True, flag_value=False, default=True, help="Skip the checks."
    ),
)
address_options = together(
    click.option(
        "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
    ),
    click.option(
        "--port",
        type=click.IntRange(1, 65535),
        default=8000,
        show_default=True,
        help="The port to listen on.",
    ),
)


def model_option(required: bool) -> Callable[[Command], Command]:
    return click.option(
        "--model",
        required=required,
        metavar="DIR|ID",
        help="A model or a LoRA adapter: its folder, or its id on the Hub.",
    )


server_options = together(
    flags_argument,
    model_option(required=True),
    gpus_option,
    replicas_option,
    cpu_option,
    parsers_option,
    quick_option,
    address_options,
    container_options,
    check_options,
)
