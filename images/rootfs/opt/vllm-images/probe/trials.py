"""Starts a family with random weights and uses it. That shows that its kernels load and run."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Callable

from . import samples, settings
from .families import Family
from .step import Context, NotRun

_TOKENS = 16
# Kernels are chosen by the number of tokens. The longest prompt takes two batches, and is more
# than sparse attention looks at.
*_PROMPTS, _LONG_PROMPT = (
    {"prompt_token_ids": [10 + at % 200 for at in range(length)]} for length in (5, 300, 2500)
)
_PATTERN = r'\{"sure": (true|false), "digit": [0-9]\}'


def check(name: str, family: Family, context: Context) -> str:
    import vllm

    [architecture] = family.config["architectures"]
    if architecture not in vllm.ModelRegistry.get_supported_archs():
        raise NotRun(f"vLLM {vllm.__version__} predates {architecture}.")
    # vLLM 0.10.2 knows Whisper by its path.
    folder = Path(context.scratch, name, family.config["model_type"])
    samples.write_model(family, folder)
    llm = vllm.LLM(str(folder), **{**settings.for_family(context), **family.settings})
    return f"{architecture} {TRIALS[family.trial](llm, family, folder)}."


def _generate(llm: Any, prompts: list[Any], temperature: float = 1, **options: Any) -> list[Any]:
    from vllm import SamplingParams

    parameters = SamplingParams(
        temperature=temperature, top_p=0.9, max_tokens=_TOKENS, ignore_eos=True, detokenize=False
    )
    results = llm.generate(prompts, parameters, use_tqdm=False, **options)
    tokens = [list(result.outputs[0].token_ids) for result in results]
    if [len(each) for each in tokens] != [_TOKENS] * len(prompts):
        raise RuntimeError(f"Asked for {_TOKENS} tokens a prompt, vLLM gave {tokens}.")
    return tokens


def _text(llm: Any, family: Family, folder: Path) -> str:
    _generate(llm, [*_PROMPTS, _LONG_PROMPT])
    return "generated after short and long prompts"


def _image(llm: Any, family: Family, folder: Path) -> str:
    from PIL import Image

    picture = Image.radial_gradient("L").convert("RGB")
    question = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
    _generate(llm, [{"prompt": question, "multi_modal_data": {"image": picture}}, *_PROMPTS])
    return "generated after a picture, and after text alone"


def _audio(llm: Any, family: Family, folder: Path) -> str:
    try:
        from vllm.multimodal.media import AudioMediaIO
    except ImportError:
        from vllm.multimodal.audio import AudioMediaIO

    sound = AudioMediaIO().load_bytes(samples.tone())
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": sound}},
        "decoder_prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
    }
    _generate(llm, [prompt])
    return "generated after a WAV file that vLLM decoded and resampled"


def _embedding(llm: Any, family: Family, folder: Path) -> str:
    width = family.config["hidden_size"]
    vectors = [result.outputs.embedding for result in llm.embed(_PROMPTS, use_tqdm=False)]
    if [sum(map(math.isfinite, vector)) for vector in vectors] != [width] * len(_PROMPTS):
        raise RuntimeError(f"The embeddings are not {width} finite numbers each.")
    return f"gave embeddings of {width} numbers"


def _lora(llm: Any, family: Family, folder: Path) -> str:
    from vllm.lora.request import LoRARequest

    samples.write_adapter(family.config, folder / "adapter")
    adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
    if _generate(llm, _PROMPTS, 0) == _generate(llm, _PROMPTS, 0, lora_request=adapter):
        raise RuntimeError("The LoRA adapter changed no token.")
    return "generated other tokens with a LoRA adapter than without"


def _pattern(llm: Any, family: Family, folder: Path) -> str:
    from vllm import sampling_params

    if hasattr(sampling_params, "StructuredOutputsParams"):
        rule = {"structured_outputs": sampling_params.StructuredOutputsParams(regex=_PATTERN)}
    else:
        rule = {"guided_decoding": sampling_params.GuidedDecodingParams(regex=_PATTERN)}
    parameters = sampling_params.SamplingParams(max_tokens=64, **rule)
    # As text: after tokens that end within a character, vLLM's decoder repeats the prompt.
    for result in llm.generate(["Sure?", "Name a digit."], parameters, use_tqdm=False):
        if not re.fullmatch(_PATTERN, result.outputs[0].text):
            raise RuntimeError(f"{result.outputs[0].text!r} does not match {_PATTERN}.")
    return "kept to a regular expression"


TRIALS: dict[str, Callable[[Any, Family, Path], str]] = {
    "text": _text,
    "image": _image,
    "audio": _audio,
    "embedding": _embedding,
    "lora": _lora,
    "pattern": _pattern,
}
