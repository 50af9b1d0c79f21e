"""Ollama 0.24, which drops old messages, cuts a long one, and slides its window."""

import json

from tests.standins.base import (
    LINES,
    Rejected,
    StandIn,
    Stream,
    messages_reply,
    openai_reply,
    responses_reply,
)
from tests.support.servers import tokens

_TRAINED = 32768


def prints_everything(messages, tools):
    """The template that the tests give the real server."""
    said = "Tools: " + "".join(f"{json.dumps(tool)}\n" for tool in tools) if tools else ""
    for one in messages:
        calls = "".join(json.dumps(call["function"]) for call in one.get("tool_calls") or ())
        text = f"{one.get('thinking') or ''}{one.get('content') or ''}{calls}"
        said += f"<|im_start|>{one['role']} {one.get('tool_name') or ''}\n{text}<|im_end|>\n"
    return said + "<|im_start|>assistant\n"


class Ollama(StandIn):
    answered_by_counts = ("/api/embed", "/v1/embeddings")

    def __init__(self, max_model_len, template=prints_everything):
        super().__init__(max_model_len)
        self.template = template
        self.version = "0.24.0"
        self.digest = "first"
        self.capabilities = ["completion", "tools"]
        # The Modelfile's own length, and the length that the model is loaded with.
        self.num_ctx = self.loaded = None
        self.loads = 0
        self.model_info = {"general.architecture": "llama", "llama.context_length": _TRAINED}

    def restart(self, max_model_len):
        self.max_model_len, self.loaded = max_model_len, None

    def replace_model(self, num_ctx):
        self.digest, self.num_ctx = f"with {num_ctx}", num_ctx

    def error(self, rejected):
        return {"error": str(rejected)}

    def pages(self):
        entry = {"name": "smol:latest", "digest": self.digest, "details": {"format": "gguf"}}
        running = [entry | {"context_length": self.loaded}] if self.loaded else []
        return {
            "/api/version": {"version": self.version},
            "/v1/models": {"data": [{"id": "smol:latest", "owned_by": "library"}]},
            "/api/tags": {"models": [entry]},
            "/api/ps": {"models": running},
        }

    def posts(self):
        return {
            "/api/show": self._show,
            "/api/chat": self._native,
            "/api/generate": self._native,
            "/api/embed": self._embed,
            "/api/embeddings": self._old_embed,
            "/v1/embeddings": self._openai_embed,
            "/v1/chat/completions": lambda body: self._translated(body, openai_reply),
            "/v1/completions": lambda body: self._translated(body, openai_reply),
            "/v1/responses": lambda body: self._translated(body, responses_reply),
            "/v1/messages": lambda body: self._translated(body, messages_reply),
        }

    def _show(self, body):
        parameters = f"num_ctx {self.num_ctx}" if self.num_ctx else ""
        return {
            "model_info": self.model_info,
            "parameters": parameters,
            "capabilities": self.capabilities,
        }

    def _load(self, body):
        if body["model"].removesuffix(":latest") != "smol":
            raise Rejected(f"model '{body['model']}' not found", 404)
        asked = (body.get("options") or {}).get("num_ctx")
        length = min(asked or self.num_ctx or self.max_model_len, _TRAINED)
        self.loads, self.loaded = self.loads + (length != self.loaded), length
        return length

    def _render(self, body, messages):
        if body.get("raw") or "template" in body:
            return body["prompt"]
        return self.template(messages, body.get("tools"))

    def _run(self, body):
        """The prompt as it runs, its tokens, and those of the output."""
        length, truncates = self._load(body), body.get("truncate", True)
        told = [{"role": "system", "content": body.get("system")}] if body.get("system") else []
        messages = body.get("messages") or [*told, {"role": "user", "content": body["prompt"]}]
        whole = text = self._render(body, messages)
        while truncates and tokens(text) > length and len(messages) > 1:
            text = self._render(body, messages := messages[1:])
        if body.get("_debug_render_only"):
            return text, 0, 0
        if tokens(text) > length and not truncates:
            raise Rejected("the input length exceeds the context length")
        read, limit = min(tokens(text), length), (body.get("options") or {}).get("num_predict") or 0
        output = limit if limit > 0 else 10 * length
        if "template" not in body:  # with one, the proxy is measuring a prompt that it refuses
            self.cuts += read < tokens(whole) or read + output > length + 1
        return text, read, output

    def _native(self, body):
        if not (body.get("messages") or body.get("prompt")):
            return self._load(body) and {"done": True, "done_reason": "load"}
        text, read, output = self._run(body)
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": text}}
        reply = {"done": True, "prompt_eval_count": read, "eval_count": output}
        reply |= {"context": [0] * tokens(text)} if "prompt" in body else {}
        words = {"done": False, "message": {"role": "assistant", "content": "Canned."}}
        return Stream([words, reply], LINES) if body.get("stream", True) else reply

    def _translated(self, body, reply):
        given = body.get("messages") or body.get("input") or body["prompt"]
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        limit = body.get("max_tokens") or body.get("max_output_tokens")
        chat = {"model": body["model"], "messages": turns, "tools": body.get("tools")}
        return reply(body, *self._run(chat | {"options": {"num_predict": limit}})[1:])

    def _embed(self, body):
        most, given = self._load(body), body.get("input") or []
        sizes = [tokens(text) for text in ([given] if isinstance(given, str) else given)]
        if max(sizes, default=0) > most:
            if not body.get("truncate", True):
                raise Rejected("the input length exceeds the context length")
            self.cuts += 1
        read = sum(size if size <= most else most - 2 for size in sizes)
        return {"embeddings": [[0.0]] * len(sizes), "prompt_eval_count": read}

    def _old_embed(self, body):
        if tokens(body["prompt"]) > self._load(body):
            raise Rejected("the input length exceeds the context length", 500)
        return {"embedding": [0.0]}

    def _openai_embed(self, body):
        read = self._embed({"model": body["model"], "input": body["input"]})["prompt_eval_count"]
        return {"data": [{"embedding": [0.0]}], "usage": {"prompt_tokens": read}}
