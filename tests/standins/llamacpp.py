"""llama.cpp's server with a window that slides. Build 5649 also cuts a long prompt."""

from admission.testing.simulator import MODEL
from tests.standins.base import (
    Rejected,
    StandIn,
    Stream,
    messages_reply,
    openai_reply,
    responses_reply,
)
from tests.support.servers import tokenizer

IMAGE_TOKENS = 100


class _TooLong(Rejected):
    def __init__(self, size):
        super().__init__("the request exceeds the available context size")
        self.fields = {"n_prompt_tokens": size}


class LlamaCpp(StandIn):
    def __init__(self, max_model_len, build=9222, template=None, adds_start_token=False):
        super().__init__(max_model_len)
        self.is_new = build == 9222
        self.build_info = f"b{build}-9a532ae"
        self.template = template
        self.adds_start_token = adds_start_token
        # The most that it embeds at once, if that is less than the context.
        self.batch_size = None

    def pages(self):
        return {
            "/health": {"status": "ok"},
            "/v1/models": {"data": [{"id": "smol", "owned_by": "llamacpp"}]},
            "/props": {
                "default_generation_settings": {"n_ctx": self.max_model_len},
                "build_info": self.build_info,
                "eos_token": "<|im_end|>",
            },
        }

    def posts(self):
        newer = {
            "/v1/responses": lambda body: responses_reply(body, *self._run(body)),
            "/v1/messages": lambda body: messages_reply(body, *self._run(body)),
            "/v1/messages/count_tokens": lambda body: {"input_tokens": len(self._ids(body))},
        }
        return (newer if self.is_new else {}) | {
            "/apply-template": lambda body: {"prompt": self._render(body)},
            "/tokenize": self._tokenize,
            "/completion": self._native,
            "/v1/completions": lambda body: openai_reply(body, *self._run(body)),
            "/v1/chat/completions": lambda body: openai_reply(body, *self._run(body)),
            "/v1/embeddings": self._embed,
        }

    def _render(self, body):
        given = body.get("messages") or body["input"]
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if body.get("system"):
            turns = [{"role": "system", "content": body["system"]}, *turns]
        text = tokenizer(MODEL).apply_chat_template(
            [{**turn, "content": _text(turn.get("content")), "reasoning": None} for turn in turns],
            chat_template=self.template,
            tools=body.get("tools"),
            tokenize=False,
            add_generation_prompt=True,
        )
        return text if self.is_new else text.removesuffix("\n")

    def _tokenize(self, body):
        return {"tokens": self._encode(body.get("content", []), body.get("add_special"))}

    def _encode(self, content, special=True):
        if not isinstance(content, str):
            return content
        return [1] * bool(special and self.adds_start_token) + tokenizer(MODEL).encode(content)

    def _ids(self, body):
        return self._encode(body["prompt"] if "prompt" in body else self._render(body))

    def _run(self, body):
        length, read = self.max_model_len, len(self._ids(body))
        if read >= length:
            if self.is_new:
                raise Rejected("the request exceeds the available context size")
            half = length // 2  # it drops whole blocks of this size
            read, self.cuts = read - (read - half) // half * half, self.cuts + 1
        names = ["n_predict", *["max_completion_tokens"] * self.is_new, "max_tokens"]
        limit = next((body[name] for name in (*names, "max_output_tokens") if name in body), -1)
        output = max(limit, 1) if limit >= 0 else 10 * length
        self.cuts += read + output > length
        return read, output

    def error(self, rejected):
        return {"error": super().error(rejected)["error"] | getattr(rejected, "fields", {})}

    def _native(self, body):
        if isinstance(body["prompt"], dict):
            images = len(body["prompt"]["multimodal_data"])
            size = len(self._encode(body["prompt"]["prompt_string"])) + images * IMAGE_TOKENS
            raise _TooLong(size)
        read, output = self._run(body)
        reply = {"content": "", "stop": True, "tokens_evaluated": read, "tokens_predicted": output}
        return (
            Stream([{"content": "Canned.", "stop": False}, reply]) if body.get("stream") else reply
        )

    def _embed(self, body):
        read = len(self._encode(body["input"]))
        if self.batch_size and read > self.batch_size:
            raise Rejected(f"input is too large (current batch size: {self.batch_size})", 500)
        if read > self.max_model_len:
            raise Rejected("input is too large to process", 500)
        return {"data": [{"embedding": [0.0]}], "usage": {"prompt_tokens": read}}


def _text(content):
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""
