"""`batch`, and the options that it shares with `job --input`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import vllm_images
from vllm_images.cli.launch_options import (
    check_options,
    container_options,
    cpu_option,
    flags_argument,
    gpus_option,
    model_option,
    quick_option,
    replicas_option,
    together,
    verbose_option,
)
from vllm_images.cli.options import engine_option, target_argument, with_target
from vllm_images.cli.output import Command, print_findings, print_json, printable
from vllm_images.cli.pick import parsers_option

_PATH = click.Path(path_type=Path)


def dataset_options(required: bool) -> Callable[[Command], Command]:
    return together(
        click.option(
            "--input",
            type=_PATH,
            required=required,
            metavar="FILE|DIR",
            help="The rows to answer: a JSONL, CSV or Parquet file, or a folder of them.",
        ),
        click.option(
            "--output",
            type=_PATH,
            required=required,
            metavar="FILE",
            help="Where the answers go. A table's name ends in .parquet, .csv or .jsonl.",
        ),
        click.option(
            "--prompt",
            metavar="TEXT",
            help="What to ask of each row, with {column} for a cell. Without it, each row is a "
            "request in OpenAI's format.",
        ),
        click.option(
            "--system", metavar="TEXT", help="A system message, which may name cells too."
        ),
        click.option("--max-tokens", type=int, metavar="N", help="The longest answer."),
        click.option("--temperature", type=float, metavar="T", help="0 takes the likeliest token."),
        click.option("--top-p", type=float, metavar="P", help="Sample within this probability."),
        click.option("--top-k", type=int, metavar="K", help="Sample among this many tokens."),
        click.option("--stop", multiple=True, metavar="TEXT", help="End an answer at this text."),
        click.option("--seed", type=int, metavar="N", help="Each row's seed is made from this."),
        click.option(
            "--json-schema", type=_PATH, metavar="FILE", help="Make each answer follow this schema."
        ),
        click.option("--limit", type=int, metavar="N", help="Answer only the first N rows."),
        click.option("--resume", is_flag=True, help="Do only the rows that have no answer yet."),
    )


@click.command("batch")
@target_argument
@flags_argument
@model_option(required=True)
@dataset_options(required=True)
@gpus_option
@replicas_option
@cpu_option
@engine_option()
@parsers_option
@quick_option
@container_options
@check_options
@click.option("--dry-run", is_flag=True, help="Check the model and every row, and write nothing.")
@with_target
@verbose_option
def batch_command(as_json: bool, **options: Any) -> None:
    """Answer every row of a dataset, on this machine.

    The output has the input's columns, and then each row's answer. A batch that is interrupted
    keeps its answers, and --resume does the rest. `job --input` submits the same work to a cluster.

    \b
      vllm-images batch cu130 --model Qwen/Qwen3-8B --input questions.parquet \\
          --prompt 'Answer briefly: {question}' --output answers.parquet
    """
    try:
        result = vllm_images.batch(**options)
    except KeyboardInterrupt:
        click.echo("The answers so far are kept. Add --resume to do the rest.", err=True)
        raise
    if as_json:
        print_json(result.to_json())
    elif options["dry_run"]:
        click.echo(f"The {result.rows:,} rows can be asked. Nothing was written.")
    elif result.complete:
        rows = f"answers to {result.rows:,} rows are" if result.rows != 1 else "answer is"
        click.echo(printable(f"The {rows} in {result.output}"))
    else:
        click.echo(printable("\n".join(["The end of vLLM's log:", *result.log])), err=True)
        print_findings(result.findings, err=True)
        click.echo(f"{result.answered:,} of {result.rows:,} rows are answered.", nl=False)
        click.echo(" The same command with --resume does the rest.")
    if result.errors:
        click.echo(f"warning: vLLM refused {result.errors:,} rows. `error` says why.", err=True)
    if not options["dry_run"] and (not result.complete or result.errors == result.rows):
        raise click.exceptions.Exit(1)
