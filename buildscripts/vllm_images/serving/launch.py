"""A launch: all that is needed to start vLLM, with every question settled.

`planner.plan` makes one from a request. Engines, job scripts and manifests only render it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_images.core.findings import Finding
from vllm_images.serving.arguments import Arguments
from vllm_images.serving.container import Bind, Runnable, RunOptions
from vllm_images.serving.models.location import Model
from vllm_images.serving.models.purpose import Purpose

KEY = "VLLM_API_KEY"
# Through a pipe, so that the key is not in curl's command line.
KEY_HEADER = '-H @<(echo "Authorization: Bearer {key}")'
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """What the user asks for, in the terms that `serve`, `job` and `deploy` share."""

    model: str | None = None
    words: Sequence[str] = ()
    """What follows `--`."""
    gpus: int | None = None
    """On each node."""
    replicas: int | None = None
    prefer_replicas: bool = False
    """Whether GPUs that the model does not need run copies of it, as suits a batch."""
    cpu: bool = False
    host: str = "127.0.0.1"
    port: int = 8000
    key: bool = True
    """Whether callers need an API key."""
    parsers: bool = True
    """Whether to choose the tool and reasoning parsers that the chat template calls for."""
    quick: bool = False
    """Whether to use CUDA graphs without compilation."""
    options: RunOptions = field(default_factory=RunOptions)
    check: bool = True
    driver: str | None = None
    gpu: str | None = None
    """With `driver`, the machine that the launch is checked for, as `pick` takes them."""


@dataclass(frozen=True)
class Nodes:
    """The machines that a launch runs on."""

    count: int = 1
    gpus: int | None = None
    """How many each has, if that is known."""
    memory: int | None = None
    """The bytes of main memory on each, if that is known."""


@dataclass(frozen=True)
class Sizes:
    """vLLM's tensor, pipeline and data parallel sizes."""

    tensor: int = 1
    pipeline: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.replicas

    def flags(self) -> list[str]:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "data": self.replicas}
        pairs = ((f"--{kind}-parallel-size", str(size)) for kind, size in sizes.items() if size > 1)
        return [word for pair in pairs for word in pair]


@dataclass(frozen=True)
class Address:
    """Where a server's clients connect."""

    host: str
    port: int
    tls: bool = False

    @property
    def is_wildcard(self) -> bool:
        return self.host in _LOOPBACK

    @property
    def local_host(self) -> str:
        """Where a program on the same machine reaches it."""
        return _LOOPBACK.get(self.host, self.host)

    def url(self, host: str | None = None, port: int | str | None = None) -> str:
        return f"http{'s' * self.tls}://{bracketed(host or self.local_host)}:{port or self.port}"


def bracketed(host: str) -> str:
    """As a host is written in front of a port."""
    return f"[{host}]" if ":" in host else host


@dataclass(frozen=True)
class Launch:
    image: Runnable
    model: Model
    arguments: Arguments
    """All of vLLM's flags but the address and the rank, which depend on where it is started."""
    sizes: Sizes
    inputs: Sequence[Bind]
    """What vLLM reads from this machine: the model, and the files that its flags name."""
    options: RunOptions
    """The user's own mounts, and the variables."""
    address: Address
    key: bool
    """Whether callers need an API key. Whoever starts the launch supplies VLLM_API_KEY."""
    purpose: Purpose = Purpose.CHAT
    adapter_names: Sequence[str] = ()
    """If the user's model is a LoRA adapter, what requests call it. `model` is then its base."""
    needs_hub: bool = False
    """Whether vLLM has to download something."""
    nodes: int = 1
    ray: bool = False
    """Whether Ray joins the nodes, since this vLLM cannot do so itself."""
    settings_files: Sequence[Bind] = ()
    """Those of `inputs` that are small text files with no secret, which a manifest may carry."""
    findings: Sequence[Finding] = ()
    """Warnings and notes. An error would have refused the launch."""

    @property
    def gpus(self) -> int:
        """On each node."""
        return self.sizes.ranks // self.nodes if self.options.gpus else 0

    @property
    def served_names(self) -> Sequence[str]:
        """What requests may call the model."""
        given = self.adapter_names or self.arguments.values("--served-model-name")
        return given or [self.model.argument]

    def command(self, host: str, port: int) -> list[str]:
        address = ["--host", host, "--port", str(port)]
        return ["vllm", "serve", self.model.argument, *address, *self.arguments.words]
