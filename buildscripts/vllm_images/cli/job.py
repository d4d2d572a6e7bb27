"""`job`."""

from pathlib import Path
from typing import Any

import click

import vllm_images
from vllm_images.cli.batch import dataset_options
from vllm_images.cli.launch_options import (
    address_options,
    check_options,
    container_options,
    cpu_option,
    quick_option,
    replicas_option,
    verbose_option,
)
from vllm_images.cli.options import target_argument, with_target
from vllm_images.cli.output import print_json, printable
from vllm_images.cli.pick import parsers_option
from vllm_images.serving.engines.runtimes import JOB_RUNTIMES

_PATH = click.Path(path_type=Path)


@click.command("job")
@target_argument
@click.argument("words", nargs=-1, metavar="[-- COMMAND... | -- VLLM_FLAGS...]")
@click.option(
    "--mode",
    type=click.Choice(["command", "smoke", "serve", "batch", "warm"], case_sensitive=False),
    help="By default: command if you give one, batch with --input, else serve.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="DIR|ID",
    help="A model or a LoRA adapter. A command may have several, in $MODEL, $MODEL_2 and so on.",
)
@click.option(
    "--dataset",
    "datasets",
    multiple=True,
    metavar="DIR|ID",
    help="For a command: a dataset, whose folder is in $DATASET, $DATASET_2 and so on.",
)
@click.option("--download", is_flag=True, help="Fetch all that the job names now; it runs offline.")
@dataset_options(required=False)
@click.option("--shards", type=int, default=1, metavar="N", help="Batch: spread it over N jobs.")
@click.option(
    "--max-jobs",
    type=int,
    metavar="N",
    help="Batch: after a time limit, carry on in a new job, up to N jobs in a row. By default 10.",
)
@address_options
@click.option("--sif", type=_PATH, metavar="FILE", help="The SIF or squashfs to run, or to make.")
@click.option(
    "--engine",
    type=click.Choice(JOB_RUNTIMES, case_sensitive=False),
    help="By default the site's, else Apptainer, or Singularity where only that is installed.",
)
@click.option(
    "--scheduler",
    type=click.Choice(["pbs", "slurm"], case_sensitive=False),
    help="By default the site's, or the one that is installed.",
)
@click.option("--site", envvar="VLLM_IMAGES_SITE", metavar="NAME|FILE", help="Such as polaris.")
@click.option("--account", help="The project to charge.")
@click.option("--queue", "--partition", "queue", help="The queue or partition.")
@click.option("--qos", help="Slurm's quality of service.")
@click.option("--time", default="1:00:00", show_default=True, help="HH:MM:SS, 45m or 2h.")
@click.option(
    "--nodes",
    type=click.IntRange(1, 4096),
    default=1,
    metavar="N",
    help="How many nodes to ask for.",
)
@click.option("--gpus", type=click.IntRange(0, 64), metavar="N", help="GPUs on each node.")
@replicas_option
@cpu_option
@click.option("--gpu-type", metavar="NAME", help="The scheduler's name for the GPU to ask for.")
@click.option("--cpus", type=click.IntRange(1, 4096), metavar="N", help="Cores on each node.")
@click.option("--memory", metavar="SIZE", help="Memory on each node, as in 200G.")
@parsers_option
@quick_option
@container_options
@check_options
@click.option("--submit", is_flag=True, help="Submit the script instead of printing it.")
@click.option("--dry-run", is_flag=True, help="Print it; build, fetch and submit nothing.")
@with_target
@verbose_option
def job_command(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write a PBS or Slurm script that runs an image.

    The job is checked for --gpu and --driver, else the site's, else the latest job's. With `auto`
    as TARGET, `pick` chooses it. Where the image runs on this machine, its vLLM checks the launch
    too, but not with --dry-run or --no-check.

    \b
      vllm-images job auto --gpu 4xA100-40GB --model Qwen/Qwen3-30B-A3B --download
      vllm-images job cu128 --model ./my-model --input requests.jsonl
      vllm-images job cu128 --mode smoke
      vllm-images job cu128 --mode warm --model ./my-model
      vllm-images job cu128 --submit -- python my_script.py
    """
    from vllm_images.serving.jobs.ledger import number_of

    job, script, job_id = vllm_images.job(
        model=next(iter(models), None), more_models=models[1:], **options
    )
    if as_json:
        fields = {"scheduler": job.scheduler, "mode": job.mode, "script": script, "id": job_id}
        print_json({**fields, "target": job.image.label("target")})
    elif not options["submit"] or options["dry_run"]:
        click.echo(script, nl=False)
    elif job_id:
        click.echo(job_id)
        number = number_of(job_id)
        note = f"Submitted. `vllm-images jobs wait {number}` waits for it, and its logs go to "
        click.echo(printable(f"{note}{job.folder / f'vllm-job-{number}'}."), err=True)
