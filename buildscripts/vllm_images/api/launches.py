"""The steps that `serve`, `job` and `deploy` share around `plan`."""

from collections.abc import Iterable
from pathlib import Path

from vllm_images.api.target import Resolved, resolve
from vllm_images.core.findings import Finding, Severity
from vllm_images.core.progress import SILENT, Progress
from vllm_images.hardware.host import Host
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.launch import Launch, LaunchRequest, Nodes, Sizes
from vllm_images.serving.models.location import Model
from vllm_images.serving.parallelism import choose_sizes
from vllm_images.serving.pick.check import Check
from vllm_images.serving.pick.suitability import best_target, examine
from vllm_images.serving.planner import read_arguments
from vllm_images.stacks.advisories import critical

AUTO = "auto"


def choose_target(
    target: Resolved, request: LaunchRequest, model: Model | None, host: Host, nodes: Nodes
) -> Resolved:
    """For `auto`, the target that `pick` names for the GPUs that the launch will use."""
    if target.text != AUTO or Path(AUTO).is_file():
        return target
    workspace, check, arguments, sizes = target.workspace, Check(), Arguments(), Sizes()
    host = host.as_used(request.cpu)
    if model:
        arguments = read_arguments(request)
        check = examine(None, model, arguments, host, workspace.offline, strict=True)
        sizes = choose_sizes(check, arguments, request, nodes, SILENT)
    name, reason = best_target(check, arguments, host, sizes)
    workspace.progress.note(f"note: the target is {name}.")
    workspace.progress.detail(reason)
    return resolve(name, workspace)


def report_findings(findings: Iterable[Finding], progress: Progress) -> None:
    for finding in findings:
        show = progress.detail if finding.severity is Severity.NOTE else progress.note
        show(f"{finding.severity}: {finding.cause}: {finding.evidence}")


def report_advisories(launch: Launch, progress: Progress) -> None:
    vllm, guards = launch.image.label("vllm"), launch.image.label("guards")
    for advisory in critical(vllm, launch.arguments.words, guards=guards):
        progress.note(f"warning: {advisory.warning}")
