"""From a request to a launch. This is the only code that adds a flag to vLLM's command."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import TYPE_CHECKING

from vllm_images.core.findings import Finding, Severity, worst_first
from vllm_images.core.workspace import Workspace
from vllm_images.errors import BadInput, FaultFound
from vllm_images.hardware.facts import Facts
from vllm_images.hardware.host import Host
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.container import Runnable
from vllm_images.serving.cpu import cpu_findings, on_cpu
from vllm_images.serving.engines.image import require_vllm
from vllm_images.serving.engines.secrets import lift_secrets, refuse_secrets
from vllm_images.serving.launch import KEY, Address, Launch, LaunchRequest, Nodes, Sizes
from vllm_images.serving.models.gguf import gguf_findings
from vllm_images.serving.models.location import Model
from vllm_images.serving.models.parallel import Split
from vllm_images.serving.models.purpose import Purpose
from vllm_images.serving.named_files import IMAGE_FOLDERS, Places, named_files
from vllm_images.serving.named_models import NamedModels
from vllm_images.serving.parallelism import (
    SIZE_FLAGS,
    choose_sizes,
    needs_ray,
    node_flags,
    refuse_split_replicas,
)
from vllm_images.serving.parser_flags import parser_flags, purpose_for, read_chat
from vllm_images.serving.pick.check import Check
from vllm_images.serving.pick.suitability import examine, stack_findings
from vllm_images.serving.quick import without_compilation
from vllm_images.stacks.lockfile import Lock
from vllm_images.stacks.spec_files import own_files

if TYPE_CHECKING:  # the hub's client is slow to import
    from vllm_images.serving.models.local_copies import Staging

# vLLM's own check of the key leaves /invocations open. Images from release 0.3.0 on add this
# themselves, and earlier ones only when they are told to.
_REQUIRE_KEY = ("--middleware", "vllm_images_auth.RequireKey")
# Tells the entrypoint which sizes it may lower for a second try, since the user did not set them.
_FITTED = "VLLM_IMAGES_FITTED"
# Flags that the planner or a renderer sets, each with the option that changes it.
_OUR_FLAGS = {"--model": "--model", "--input-file": "--input", "--output-file": "--output"}
_RANK_FLAGS = ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--headless")


@dataclass(frozen=True)
class Setting:
    """Where a launch is to run."""

    image: Runnable
    lock: Lock | None
    """The image's, if this machine has it."""
    host: Host
    nodes: Nodes
    volumes: Sequence[str] = ()
    """Paths that the container has and this machine cannot look into."""
    staging: "Staging | None" = None
    """For nodes that may have no internet."""


def plan(request: LaunchRequest, model: Model, setting: Setting, workspace: Workspace) -> Launch:
    """With `request.check`, refuse a launch that is known not to start."""
    image, lock, nodes = setting.image, setting.lock, setting.nodes
    require_vllm(image)
    provided = [*setting.volumes, *own_files(lock), *IMAGE_FOLDERS]
    places = Places(request.options.binds, provided, request.check)
    files = named_files(read_arguments(request, places), places)
    arguments, secrets = lift_secrets(files.arguments)
    refuse_secrets(arguments.words)
    address, env = _address(arguments, request), dict[str, str]()
    if request.quick and not request.cpu:  # where nothing is compiled anyway
        arguments, env = without_compilation(arguments, image.label("vllm"))

    host = setting.host.as_used(request.cpu)
    findings = require_no_error(stack_findings(lock, host)) if request.check else []
    named = NamedModels(model, arguments, places, workspace.offline, setting.staging).resolve()
    model, arguments = named.model, named.arguments
    if request.check:
        gguf = gguf_findings(model, lock, request.cpu, staged=setting.staging is not None)
        findings += require_no_error([*named.findings, *gguf])
    if named.adapter_names:
        workspace.progress.note(
            f"note: {named.adapter_names[0]} is a LoRA adapter, so it is served on {model.name}. "
            "Only requests that name the adapter get it."
        )
    check = examine(lock, model, arguments, host, workspace.offline, strict=request.check)
    sizes = choose_sizes(check, arguments, request, nodes, workspace.progress)
    check = check.with_replicas(sizes.replicas)
    if request.check:
        findings += require_no_error(_model_findings(check, sizes, arguments, request, nodes))

    needed = {f: v for f, v in _model_flags(check, sizes).items() if not arguments.is_set(f)}
    if needed:
        added = shlex.join(Arguments().with_defaults(needed).words)
        workspace.progress.note(f"note: the model needs {added}, so that is added.")
    purpose = purpose_for(check.planner.model if check.planner else None, arguments)
    if purpose is Purpose.CHAT:
        parsers, warnings = _parsers(request, named, check, setting, workspace)
        arguments, findings = arguments.with_defaults(parsers), [*findings, *warnings]
    # Requests name the model as the user did, wherever it is loaded from.
    name = {"--served-model-name": model.name} if model.argument != model.name else {}
    ray = needs_ray(image, lock, nodes.count)
    refuse_split_replicas(check, image, sizes, nodes.count, ray)
    arguments = (
        arguments.without("--host", "--port", *SIZE_FLAGS)
        .with_defaults({**needed, **node_flags(sizes, nodes.count, ray)})
        .after([*(_REQUIRE_KEY if request.key else ()), *sizes.flags()])
        .with_defaults(name)
    )

    env |= {_FITTED: ",".join(needed)} if needed else {}
    options = replace(request.options, env={**env, **request.options.env, **secrets}, gpus=True)
    if not request.key and options.env.get(KEY):
        raise BadInput("--no-key was given together with a key.", "Leave one of them out.")
    in_volume = Places(elsewhere=setting.volumes).is_provided(model.argument)
    return Launch(
        image=image,
        model=model,
        arguments=arguments,
        sizes=sizes,
        inputs=[*([] if in_volume else model.binds()), *named.binds, *files.binds],
        options=on_cpu(options, image) if request.cpu else options,
        address=address,
        key=request.key,
        purpose=purpose,
        adapter_names=named.adapter_names,
        needs_hub=named.needs_hub,
        nodes=nodes.count,
        ray=ray,
        settings_files=files.settings,
        findings=findings,
    )


def read_arguments(request: LaunchRequest, places: Places | None = None) -> Arguments:
    """The user's own arguments for vLLM. Without `places`, a missing file is left to `plan`."""
    places = places or Places(request.options.binds, strict=False)
    arguments = Arguments.parse(request.words, places.locate)
    for flag, option in _OUR_FLAGS.items():
        if any(given.flag == flag for given in arguments.typed().options):
            raise BadInput(f"vllm-images sets {flag} itself.", f"Use {option}, before `--`.")
    if request.cpu and request.gpus:
        raise BadInput(
            "--cpu and --gpus exclude each other.",
            "To split a model over processes on the CPU, add `-- --tensor-parallel-size N`.",
        )
    return arguments


def refuse_rank_flags(arguments: Arguments, nodes: int) -> None:
    """For a job, whose script joins the nodes."""
    for flag in (*_RANK_FLAGS, *["--distributed-executor-backend"] * (nodes > 1)):
        if arguments.is_set(flag):
            raise BadInput(f"vllm-images sets {flag} itself.", "Use --nodes, before `--`.")


def require_no_error(findings: Iterable[Finding]) -> list[Finding]:
    """Raise the first error, or else return the warnings and notes."""
    ranked = worst_first(findings)
    if ranked and (first := ranked[0]).severity is Severity.ERROR:
        message = f"{first.cause}: {first.evidence}"
        raise FaultFound(message, f"{first.fix} --no-check goes on anyway.")
    return ranked


def _address(arguments: Arguments, request: LaunchRequest) -> Address:
    """vLLM's own --host and --port win over ours."""
    host, port = (
        arguments.value("--host") or request.host,
        arguments.count("--port") or request.port,
    )
    if port > 65535:
        raise BadInput(f"There is no port {port}.", "Give one up to 65535.")
    if "%" not in host:  # an IPv6 zone may be any text, and the address goes into shell lines
        with suppress(ValueError):
            checked = ip_address("127.0.0.1" if host.lower() == "localhost" else host)
            return Address(str(checked), port, tls=arguments.is_set("--ssl-certfile"))
    raise BadInput(
        f"--host {host!r} is not an IP address.", "Give one, or 0.0.0.0 for every interface."
    )


def _model_findings(
    check: Check, sizes: Sizes, arguments: Arguments, request: LaunchRequest, nodes: Nodes
) -> list[Finding]:
    findings = check.findings(Split(sizes.tensor, sizes.pipeline))
    if request.cpu and check.planner:
        return [*cpu_findings(check.planner, arguments, sizes, nodes), *findings]
    return findings


def _model_flags(check: Check, sizes: Sizes) -> dict[str, str]:
    """`pick`'s flags, but for the sizes."""
    if check.planner is None:
        return {}
    return dict(check.planner.plan(Split(sizes.tensor, sizes.pipeline)).needed)


def _parsers(
    request: LaunchRequest, named: NamedModels, check: Check, setting: Setting, workspace: Workspace
) -> tuple[dict[str, str], list[Finding]]:
    """The flags, and the warnings about the chat template. It says what it chose."""
    version = setting.image.label("vllm") or ""
    facts = Facts.from_json(setting.lock.facts) if setting.lock else Facts({"vllm": version})
    model, arguments = check.planner.model if check.planner else None, named.arguments
    try:
        chat = read_chat(named.tokenizer, model, arguments, named.places)
    except BadInput:
        if request.check:
            raise
        chat = None
    flags, findings = parser_flags(chat, arguments, facts, request.parsers)
    if flags:
        added = shlex.join(Arguments().with_defaults(flags).words)
        workspace.progress.note(f"note: the chat template calls for {added} (or use --no-parsers).")
    notes = [one for one in findings if one.severity is Severity.NOTE]
    for note in notes if chat else ():  # the next request may fail of this, so it is always shown
        workspace.progress.note(f"note: {note.evidence}")
    return flags, [one for one in findings if not (chat and one in notes)]
