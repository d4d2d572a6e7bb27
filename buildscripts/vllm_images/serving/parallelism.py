"""How a launch is spread over its GPUs and nodes."""

from packaging.version import Version

from vllm_images.core.progress import Progress
from vllm_images.errors import BadInput
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.container import Runnable
from vllm_images.serving.launch import LaunchRequest, Nodes, Sizes
from vllm_images.serving.pick.check import Check
from vllm_images.stacks.lockfile import Lock

SIZE_FLAGS = tuple(f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))
_USUAL_MOST_GPUS = 8
_HAS_NNODES = Version("0.11.1")
_SPLITS_NO_DENSE_REPLICA = "0.19."  # for the reason in the image's site/vllm_images_replicas.py


def choose_sizes(
    check: Check, arguments: Arguments, request: LaunchRequest, nodes: Nodes, progress: Progress
) -> Sizes:
    """Complete the sizes that the user gave, so that they use the GPUs that were asked for."""
    tensor, pipeline, replicas = map(arguments.count, SIZE_FLAGS)
    if request.replicas and replicas not in (None, request.replicas):
        raise BadInput(
            f"--replicas is {request.replicas}, but --data-parallel-size is {replicas}.",
            "They mean the same. Give one of them.",
        )
    undecided = not (tensor or pipeline or replicas or request.replicas)
    replicas = request.replicas or replicas or 1
    gpus = None if request.cpu else request.gpus
    if gpus is None:
        named = (tensor or 1) * (pipeline or 1) * replicas
        # A tensor size alone is one node's, unless it is more than a node has.
        per_node = named == tensor and not pipeline and named <= (nodes.gpus or _USUAL_MOST_GPUS)
        gpus = max(named if per_node else named // nodes.count, 1 if tensor else nodes.gpus or 1)

    in_all = gpus * nodes.count
    if undecided and request.prefer_replicas and (enough := _fewest_gpus(check, gpus)):
        replicas = in_all // enough
        if replicas > 1:
            progress.note(
                f"note: the model fits {enough} GPU{'s' * (enough > 1)}, so {replicas} replicas "
                "of it run. --replicas sets another number."
            )
    share = max(in_all // replicas, 1)
    if not tensor and not pipeline and share > 1:
        tensor, pipeline = check.best_split(share, min(gpus, share))
        if tensor < min(gpus, share):
            progress.note(
                f"note: the model does not divide by tensor parallel {min(gpus, share)}, so this "
                f"uses {tensor}, with pipeline parallel {pipeline}."
            )
    tensor = tensor or max(share // (pipeline or 1), 1)
    pipeline = pipeline or (max(share // tensor, 1) if nodes.count > 1 else 1)
    sizes = Sizes(tensor, pipeline, replicas)
    if sizes.ranks > in_all or (nodes.count > 1 and sizes.ranks != in_all):
        raise BadInput(
            f"{' '.join(sizes.flags()) or 'The model'} takes {sizes.ranks} "
            f"GPU{'s' * (sizes.ranks > 1)}, but {in_all} are asked for "
            f"({gpus} on each of {nodes.count} node{'s' * (nodes.count > 1)}).",
            "Make --gpus times the nodes equal to the product of the parallel sizes, or leave the "
            "sizes out to have them chosen.",
        )
    return sizes


def _fewest_gpus(check: Check, per_node: int) -> int | None:
    """Of one node, that are known to hold the model with its whole context."""
    planner = check.planner
    # vLLM's data parallelism splits a mixture's experts over all the GPUs, and does not copy them.
    if planner is None or not _is_known_to_be_dense(check):
        return None
    for count in (count for count in range(1, per_node + 1) if per_node % count == 0):
        found = (plan := planner.using(count)) and plan.estimate
        if found and found.fits and found.context == found.length:
            return count
    return None


def _is_known_to_be_dense(check: Check) -> bool:
    shape = check.planner.model.shape if check.planner else None
    return shape is not None and not shape.experts


def needs_ray(image: Runnable, lock: Lock | None, nodes: int) -> bool:
    version = image.label("vllm")
    if nodes == 1 or not version or Version(version) >= _HAS_NNODES:
        return False
    if lock and not lock.version("ray"):
        raise BadInput(
            f"vLLM {version} needs Ray to use several nodes, and {lock.name} has none.",
            "Add ray to the spec's packages, or use one node.",
        )
    return True


def refuse_split_replicas(
    check: Check, image: Runnable, sizes: Sizes, nodes: int, ray: bool
) -> None:
    """Where this vLLM cannot give one of several replicas more than one node."""
    if sizes.replicas == 1 or sizes.replicas % nodes == 0:
        return
    version = image.label("vllm") or ""
    if ray or (_is_known_to_be_dense(check) and version.startswith(_SPLITS_NO_DENSE_REPLICA)):
        raise BadInput(
            f"This vLLM keeps each replica of this model on one node, so it cannot spread "
            f"{sizes.replicas} replicas over {nodes} nodes.",
            f"Ask for a multiple of {nodes} replicas, or use a target with a later vLLM.",
        )


def node_flags(sizes: Sizes, nodes: int, ray: bool) -> dict[str, str]:
    """The flags that join several nodes, as far as they are the same on each."""
    if nodes == 1:
        return {}
    if not ray:
        return {"--distributed-executor-backend": "mp", "--nnodes": str(nodes)}
    if sizes.replicas == 1:
        return {"--distributed-executor-backend": "ray"}
    return {
        "--distributed-executor-backend": "ray",
        "--data-parallel-backend": "ray",
        # Otherwise vLLM tries to put all of them on the first node.
        "--data-parallel-size-local": str(sizes.replicas // nodes),
    }
