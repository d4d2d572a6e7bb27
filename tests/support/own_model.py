"""A tool call and a LoRA adapter, through `serve` and the `openai` client."""

import json

from support import chat
from support.adapters import write_adapter
from support.templates import template

WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def example(city):
    """A model this small calls a tool only after it has seen that done."""
    call = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    calls = [{"id": city, "type": "function", "function": call}]
    return [
        {"role": "user", "content": f"Weather in {city}"},
        {"role": "assistant", "tool_calls": calls},
    ]


def adapter_for(chat_model, folder):
    """Of a rank above vLLM's default, and with a chat template that has tools."""
    shapes = {f"model.layers.{layer}.self_attn.o_proj": (576, 576) for layer in range(0, 30, 5)}
    adapter = write_adapter(folder, chat_model, shapes, rank=24, scale=0.5)
    (adapter / "chat_template.jinja").write_text(template())
    return adapter


def check_adapter_and_tool_call(ready, chat_model, adapter):
    assert ready["model"] == str(adapter)
    client = chat.client_of(ready)

    def reply(model, messages, **more):
        answer = client.chat.completions.create(
            model=str(model), messages=messages, temperature=0, **more
        )
        return answer.choices[0]

    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in reply(chat_model, question, max_tokens=12).message.content
    assert "Paris" not in reply(adapter, question, max_tokens=12).message.content

    shown = [*example("Rome"), *example("Oslo"), *example("Lima"), example("Paris")[0]]
    tools = [{"type": "function", "function": WEATHER}]
    choice = reply(chat_model, shown, tools=tools, max_tokens=60)
    assert choice.finish_reason == "tool_calls", choice
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
