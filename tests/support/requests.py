"""Request bodies, and the recorded data."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "vllm-counts.json").read_text(encoding="utf-8"))

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
SYSTEM_ONE = "/v1/systemone"
# What SmolLM2's template puts around one user message.
CHAT_OVERHEAD = 30

QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "team": {"instructions": "Whose is it?", "criteria": {"ops": "machines", "law": None}},
    "mood": {"type": "score", "instructions": {"rate": "the mood"}, "criteria": ["low", "high"]},
}
STATES = {
    "text": "The pump in hall 3 has leaked since Monday.\n",
    "object": {"pump": 3, "notes": ["leaks", {"since": "Mönday", "litres": 1.5}], "ok": None},
    "cjk": {"報告": "三号館のポンプから水が漏れています。" * 3},
    "hex": "9f86d081884c7d659a2feaa0c55ad015" * 4,
    "empty": "",
    "zero": 0,
    "empty-list": [],
    "null": None,
}


def chat(content="Hello", **fields):
    return {"model": "smol", "messages": [{"role": "user", "content": content}], **fields}


def completion(prompt="Hello", **fields):
    return {"model": "smol", "prompt": prompt, **fields}


def decision(state="A record.", questions=1, **fields):
    return {"state": state, "questions": dict(list(QUESTIONS.items())[:questions]), **fields}


def form(request, **further_fields):
    """A decision as a multipart form with one image. It gives the body and its headers."""
    request = request if isinstance(request, str) else json.dumps(request)
    parts = [(f'name="{name}"', text.encode()) for name, text in further_fields.items()]
    parts.append(('name="request"', request.encode()))
    parts.append(('name="part"; filename="a.png"', b"\x89PNG\r\n\x1a\n" * 100))
    body = b"".join(
        b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % (name.encode(), content)
        for name, content in parts
    )
    return body + b"--b--\r\n", {"Content-Type": "multipart/form-data; boundary=b"}
