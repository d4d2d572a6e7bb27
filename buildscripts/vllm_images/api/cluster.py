"""Check a job, stage its model and its image, then write its script and submit it."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_images.api.job_check import require_vllm_accepts
from vllm_images.api.launches import choose_target, report_advisories, report_findings
from vllm_images.api.target import Resolved, TargetLike, resolve
from vllm_images.core import gc_roots
from vllm_images.core.progress import SILENT
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput, Error, MachineLacks
from vllm_images.hardware.host import Host
from vllm_images.images.oci.layout import Layout
from vllm_images.images.sif.writer import require_sif_space, stage_writer
from vllm_images.serving.batches.batch import Batch
from vllm_images.serving.batches.request import BatchRequest, Sampling
from vllm_images.serving.container import Bind, Runnable, run_options
from vllm_images.serving.engines.compat import compat_binds
from vllm_images.serving.jobs import checks, ledger, tasks
from vllm_images.serving.jobs.image import choose_sif
from vllm_images.serving.jobs.job import Job, Serve, Written, writer_path
from vllm_images.serving.jobs.request import USUAL_MAX_JOBS, JobRequest, mode_of
from vllm_images.serving.jobs.schedulers.table import SCHEDULERS, detect_scheduler
from vllm_images.serving.jobs.script import render
from vllm_images.serving.jobs.site import Site, load_site
from vllm_images.serving.launch import Nodes
from vllm_images.serving.parallelism import needs_ray
from vllm_images.serving.pick.records import compute_host
from vllm_images.serving.planner import Setting


def job(
    target: TargetLike,
    workspace: Workspace | None = None,
    *,
    words: Sequence[str] = (),
    mode: str | None = None,
    model: str | None = None,
    more_models: Sequence[str] = (),
    datasets: Sequence[str] = (),
    download: bool = False,
    input: Path | None = None,
    output: Path | None = None,
    prompt: str | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: Sequence[str] = (),
    seed: int | None = None,
    json_schema: Path | None = None,
    limit: int | None = None,
    resume: bool = False,
    shards: int = 1,
    max_jobs: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    sif: Path | None = None,
    engine: str | None = None,
    scheduler: str | None = None,
    site: str | None = None,
    account: str | None = None,
    queue: str | None = None,
    qos: str | None = None,
    time: str = "1:00:00",
    nodes: int = 1,
    gpus: int | None = None,
    replicas: int | None = None,
    cpu: bool = False,
    gpu_type: str | None = None,
    gpu: str | None = None,
    driver: str | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    parsers: bool = True,
    quick: bool = False,
    binds: Sequence[str | Bind] = (),
    env: Mapping[str, str | None] | None = None,
    check: bool = True,
    submit: bool = False,
    dry_run: bool = False,
) -> Written:
    """Write a PBS or Slurm script, and with `submit` queue it.

    `words` is a command to run, or more flags for vLLM. The rest are the options of `job`.
    """
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        stop=tuple(stop),
        seed=seed,
        json_schema=json_schema,
    )
    batch = None
    if input:
        batch = BatchRequest(
            input=input,
            output=output,
            prompt=prompt,
            system=system,
            sampling=sampling,
            limit=limit,
            resume=resume,
        )
    elif output or prompt or system or limit or resume or sampling != Sampling():
        raise BadInput(
            "--output, --prompt, --resume and the like are for a batch job, which needs --input.",
            "Add --input FILE, or leave them out.",
        )
    request = JobRequest(
        words=words,
        mode=mode,
        model=model,
        more_models=more_models,
        datasets=datasets,
        download=download,
        batch=batch,
        shards=shards,
        max_jobs=max_jobs,
        host=host,
        port=port,
        sif=sif,
        engine=engine,
        scheduler=scheduler,
        site=site,
        account=account,
        queue=queue,
        qos=qos,
        time=time,
        nodes=nodes,
        gpus=gpus,
        replicas=replicas,
        cpu=cpu,
        gpu_type=gpu_type,
        gpu=gpu,
        driver=driver,
        cpus=cpus,
        memory=memory,
        parsers=parsers,
        quick=quick,
        options=run_options(binds, env, must_exist=check),  # a folder may be on the nodes alone
        check=check,
        submit=submit,
        dry_run=dry_run,
    )
    return write_job(resolve(target, workspace), request)


def write_job(target: Resolved, request: JobRequest) -> Written:
    planned, store = plan_job(target, request), target.workspace.store
    if request.dry_run:
        return Written(planned, render(planned), None)
    if isinstance(planned.task, Batch) and planned.task.left == 0:
        target.workspace.progress.note(f"Nothing is left to do: see {planned.task.output}.")
        return Written(planned, render(planned), None)
    if digest := planned.image.digest:
        # A printed script may be submitted any number of times, so its root can only expire.
        root = gc_roots.add_gc_root(store, digest, uuid.uuid4().hex if request.submit else "script")
        planned = replace(planned, gc_root=root if request.submit else None)
    script = render(planned)
    if not request.submit:
        return Written(planned, script, None)
    try:
        job_id = SCHEDULERS[planned.scheduler].submit(script)
    except Error:
        ledger.Entry.of(planned).release()
        raise
    ledger.add(store, job_id, ledger.Entry.of(planned))
    return Written(planned, script, job_id)


def plan_job(target: Resolved, request: JobRequest) -> Job:
    return target.with_repair(lambda: _plan_job(target, request))


def _plan_job(target: Resolved, request: JobRequest) -> Job:
    """Quick checks come first, so that a slip of the hand costs no download."""
    site, workspace = load_site(request.site).in_queue(request.queue), target.workspace
    scheduler = request.scheduler or site.scheduler or detect_scheduler()
    mode, host = mode_of(request), _host_of(request, site, workspace)
    gpus = host.gpus if request.gpus is None else request.gpus
    request = replace(request, gpus=gpus, options=checks.options_of(request, site))
    allocation = checks.allocation_of(request, site, workspace, scheduler)
    nodes = Nodes(
        1 if mode == "smoke" else request.nodes,  # smoke tests each node by itself
        None if request.cpu else site.gpus_per_node,
        allocation.gigabytes and allocation.gigabytes << 30,
    )

    target = choose_target(target, request, tasks.model_to_judge(request), host, nodes)
    lock = target.lock_of(known := target.known())
    known = replace(known, engine=checks.runtime_of(known, request, site, scheduler))
    ray = needs_ray(known, lock, nodes.count)
    work = tasks.plan_work(request, Setting(known, lock, host, nodes), allocation.gpus, workspace)
    report_findings(work.findings, workspace.progress)
    allocation = checks.with_gpus(allocation, work.gpus, request, site)
    if isinstance(work.task, Batch):
        allocation = replace(allocation, shards=max(min(request.shards, work.task.most_shards), 1))
    if isinstance(work.task, Serve):
        report_advisories(work.task.launch, workspace.progress)

    image, layout = job_image(target, known, request)
    if work.gpus:
        image = replace(image, gpu_binds=compat_binds(lock, host, workspace, request.dry_run))
    here, store = Path.cwd(), workspace.store.root
    job = Job(work.task, scheduler, allocation, site, image, work.options, here, store, ray, layout)
    if request.check and not request.dry_run:
        require_vllm_accepts(job, host.gpu, workspace)
    return replace(job, max_jobs=request.max_jobs or USUAL_MAX_JOBS)


def _host_of(request: JobRequest, site: Site, workspace: Workspace) -> Host:
    """A --gpu-type of the user's own may not be the site's usual GPU."""
    other_type = request.gpu_type not in (None, site.gpu_type)
    gpu = site.gpu if request.gpu is None and not other_type else request.gpu
    driver = site.driver if request.driver is None else request.driver
    if request.cpu or not request.check:
        workspace = replace(workspace, progress=SILENT)
    host = compute_host(workspace, driver, gpu, request.gpu_type or site.gpu_type)
    return host.as_used(request.cpu)


def job_image(
    target: Resolved, known: Runnable, request: JobRequest
) -> tuple[Runnable, Path | None]:
    workspace = target.workspace

    def to_convert(sif: Path) -> Layout:
        layout = target.layout
        if request.check:
            layout.check()
            require_sif_space(layout, sif, "--sif")
        try:
            fetching = replace(workspace, offline=workspace.offline or request.dry_run)
            stage_writer(layout, fetching, writer_path(workspace.store.root, layout.digest))
        except MachineLacks:
            if not request.dry_run:
                raise
            workspace.progress.note(
                "warning: this script needs files that --dry-run does not fetch."
            )
        return layout

    return choose_sif(target.text, known, request, workspace, to_convert)
