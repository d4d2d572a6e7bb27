"""Starting the probe and collecting what it says."""

import subprocess
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_images.core.progress import Progress
from vllm_images.core.secrets import redactor
from vllm_images.diagnostics.explain.text import plain
from vllm_images.diagnostics.smoke.families import checked_names
from vllm_images.errors import BadInput
from vllm_images.images.reports import Report, parse_report
from vllm_images.serving.engines.invocation import Invocation
from vllm_images.serving.engines.process import started

_PROGRESS_PREFIX = "smoke: "
_KEPT_LINES = 200


@dataclass(frozen=True)
class Request:
    require_gpu: bool = False
    model: str | None = None
    quick: bool = False
    tensor_parallel: int | None = None
    timeout: float | None = None
    families: Sequence[str] | None = None
    """With no names, all of them."""

    def arguments(self) -> list[str]:
        values = {
            "--model": self.model,
            "--tensor-parallel": self.tensor_parallel,
            "--timeout": self.timeout,
        }
        return [
            "--json",
            *["--require-gpu"] * self.require_gpu,
            *["--quick"] * self.quick,
            *(f"{flag}={value}" for flag, value in values.items() if value is not None),
            *(() if self.families is None else ("--families", *checked_names(self.families))),
        ]


@dataclass(frozen=True)
class NoReport:
    """The probe did not start, or did not live to report."""

    exit_code: int
    log: str

    @property
    def reason(self) -> str:
        # Apptainer ends with a line of colour alone.
        last = plain(self.log).strip().rpartition("\n")[2]
        return last[:500] or f"exit code {self.exit_code}"


def launch(invocation: Invocation, progress: Progress) -> Report | NoReport:
    redact = redactor(invocation.secrets())  # reports are kept, and people pass them on
    others: deque[str] = deque(maxlen=_KEPT_LINES)
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
        with started(invocation, **streams) as process:
            assert process.stderr
            for raw in process.stderr:
                line = redact(raw.decode(errors="replace"))
                if line.startswith(_PROGRESS_PREFIX):
                    progress.note(": ".join(line.split(": ", 3)[:3]))
                else:
                    others.append(line)
            process.wait()
        output.seek(0)
        printed = redact(output.read().decode(errors="replace")).encode()
    try:
        # A sitecustomize or an engine's hook may have printed something first.
        return parse_report(printed[max(printed.find(b'{\n "schema"'), 0) :])
    except BadInput:
        return NoReport(process.returncode, "".join(others))
