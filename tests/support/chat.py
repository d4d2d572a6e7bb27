"""Asks a server through the `openai` client. As a program it takes URL and MODEL."""

import json
import sys
from pathlib import Path

import openai

_ANSWERS = Path(__file__).parents[2] / "images/rootfs/opt/vllm-images/models/answers.json"
DIALOGUES = json.loads(_ANSWERS.read_bytes())["dialogues"]
KNOWN_ANSWERS = [dialogue["answer"] for dialogue in DIALOGUES]
# The dialogues of one question, which a row of a table can ask.
ANSWER_TO = {d["messages"][0]["content"]: d["answer"] for d in DIALOGUES if not d["messages"][1:]}


def client(url, key=None):
    # vLLM 0.19 drops a connection unannounced after a refusal, so none is used twice.
    once = {"Connection": "close"}
    direct = openai.DefaultHttpxClient(trust_env=False, timeout=300, headers=once)  # no proxy
    return openai.OpenAI(base_url=url, api_key=key, http_client=direct, max_retries=0)


def client_of(ready):
    """For what `serve --json` printed."""
    return client(ready["url"], Path(ready["key_file"]).read_text().strip())


def streamed(server, model, messages, **options):
    """The pieces of a greedy answer."""
    chunks = server.chat.completions.create(
        model=model, messages=messages, temperature=0, stream=True, **options
    )
    return [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]


def answers(server, model):
    """To the questions that the image's two tiny models know."""
    return ["".join(streamed(server, model, dialogue["messages"])) for dialogue in DIALOGUES]


if __name__ == "__main__":
    print(json.dumps(answers(client(sys.argv[1]), sys.argv[2])))
