"""A tool call and a LoRA adapter, through `serve` with no flags."""

from support.own_model import adapter_for, check_adapter_and_tool_call
from support.servers import serving
from vllm_images.serving.engines.ports import free_port


def test_an_adapter_is_served_on_its_base_and_a_tool_is_called(tool, chat_model, user):
    adapter = adapter_for(chat_model, user.folder())  # which is outside the current folder
    with serving(tool, "--model", adapter, "--port", free_port()) as ready:
        check_adapter_and_tool_call(ready, chat_model, adapter)
