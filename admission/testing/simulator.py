"""A simulated vLLM for the demo and the tests: a real tokenizer, real counts, canned answers.

It cuts as vLLM 0.32 does when a request allows that. It shares no counting code with the
proxy, so that each checks the other.

    python -m admission.testing.simulator PORT [MAX_MODEL_LEN]
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from admission.core.jsonbody import JsonObject
from admission.tokenizer.local import load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANNED = "This answer is canned: the model is simulated."
_BILLING = "x-anthropic-billing-header"
_CUT = "truncate_prompt_tokens"
_LONGEST_VOCABULARY_ENTRY = 81

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Rejected(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class SimulatedVllm:
    def __init__(self, tokenizer: Any, max_model_len: int, model: str = MODEL) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self.model = model
        self.version = "0.32.0"

    def application(self) -> web.Application:
        app = web.Application(client_max_size=1 << 30, middlewares=[self._errors])
        posts = {
            "/tokenize": self.tokenize,
            "/detokenize": self._detokenize,
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._chat,
            "/v1/chat/completions/batch": self._batch,
            "/v1/responses": self._respond,
            "/v1/messages": self._message,
            "/v1/messages/count_tokens": self._count_message,
            **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), self.pool),
        }
        for path, answer in posts.items():
            app.router.add_post(path, self.json_route(answer))
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/v1/models", self._models)
        return app

    @web.middleware
    async def _errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPException as missing:
            return web.json_response({"detail": missing.reason}, status=missing.status)
        except ConnectionError:
            raise
        except Exception as error:
            status, param = getattr(error, "status", 400), getattr(error, "param", None)
            kind = "NotFoundError" if status == 404 else "BadRequestError"
            said = {"message": str(error), "type": kind, "param": param, "code": status}
            return web.json_response({"error": said}, status=status)

    def json_route(self, answer: Callable[[JsonObject], JsonObject]) -> Handler:
        async def route(request: web.Request) -> web.StreamResponse:
            body = json.loads(await request.read())
            if body.get("model") not in (None, "", self.model):
                raise Rejected(f"The model `{body['model']}` does not exist.", 404, "model")
            reply = {"id": "simulated", "model": self.model, "created": 0, **answer(body)}
            if body.get("stream") and request.path in ("/v1/completions", "/v1/chat/completions"):
                return await self._stream(request, body, reply)
            return web.json_response(reply)

        return route

    async def _stream(
        self, request: web.Request, body: JsonObject, reply: JsonObject
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        frames: list[JsonObject] = [
            {"choices": [{"index": 0, "text": f"{word} ", "delta": {"content": f"{word} "}}]}
            for word in CANNED.split()
        ]
        if (body.get("stream_options") or {}).get("include_usage"):
            frames.append({"choices": [], "usage": reply["usage"]})
        for frame in frames:
            await response.write(f"data: {json.dumps({'id': reply['id'], **frame})}\n\n".encode())
            await asyncio.sleep(0.001)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self.version})

    async def _models(self, request: web.Request) -> web.Response:
        card = {
            "id": self.model,
            "owned_by": "vllm",
            "root": MODEL,
            "parent": None,
            "max_model_len": self.max_model_len,
        }
        return web.json_response({"object": "list", "data": [card]})

    def tokenize(self, body: JsonObject) -> JsonObject:
        if "messages" in body:
            ids = self._chat_ids(body["messages"], body | {_CUT: None})
        else:
            ids = self._text_ids(body["prompt"], body.get("add_special_tokens", True), {})
        _check_length(len(ids), max(2 * self.max_model_len, 131072))
        return {"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids}

    def _detokenize(self, body: JsonObject) -> JsonObject:
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    def _complete(self, body: JsonObject) -> JsonObject:
        prompts = self._plain_ids(body["prompt"], body)
        labels = body.get("logprob_token_ids") or []
        odds = {f"token_id:{token}": -1.0 - rank for rank, token in enumerate(labels)}
        choice = {"index": 0, "text": CANNED, "logprobs": {"top_logprobs": [odds]}}
        return {"choices": [{**choice, "finish_reason": "length"}], "usage": self.usage(prompts)}

    def _chat(self, body: JsonObject) -> JsonObject:
        return self._batch({**body, "messages": [body["messages"]]})

    def _batch(self, body: JsonObject) -> JsonObject:
        prompts = [self._chat_ids(messages, body) for messages in body["messages"]]
        labels = body.get("logprob_token_ids") or []
        odds = [{"token": f"token_id:{token}", "logprob": -1.0} for token in labels]
        choice = {
            "message": {"role": "assistant", "content": CANNED},
            "logprobs": {"content": [{"top_logprobs": odds}]} if odds else None,
            "finish_reason": "stop",
        }
        choices = [{"index": index, **choice} for index in range(len(prompts))]
        return {"choices": choices, "usage": self.usage(prompts)}

    def _respond(self, body: JsonObject) -> JsonObject:
        given = body["input"]
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if body.get("instructions"):
            turns = [{"role": "system", "content": body["instructions"]}, *turns]
        cut = {} if body.get("truncation", "disabled") == "disabled" else {_CUT: -1}
        tokens = self.usage([self._chat_ids(turns, cut)])["prompt_tokens"]
        said = {"type": "message", "content": [{"type": "output_text", "text": CANNED}]}
        return {"output": [said], "usage": {"input_tokens": tokens, "output_tokens": 1}}

    def _message(self, body: JsonObject) -> JsonObject:
        tokens = self.usage([self._message_ids(body)])["prompt_tokens"]
        return {
            "type": "message",
            "stop_reason": "end_turn",
            "role": "assistant",
            "content": [{"type": "text", "text": CANNED}],
            "usage": {"input_tokens": tokens, "output_tokens": 1},
        }

    def _count_message(self, body: JsonObject) -> JsonObject:
        tokens = len(self._message_ids(body))
        _check_length(tokens, self.max_model_len)
        return {"input_tokens": tokens}

    def _message_ids(self, body: JsonObject) -> list[int]:
        turns = []
        if system := body.get("system"):
            if not isinstance(system, str):
                texts = (part["text"] for part in system)
                system = "".join(text for text in texts if not text.startswith(_BILLING))
            text = system.partition("\n")[2] if system.startswith(_BILLING) else system
            turns.append({"role": "system", "content": text})
        for turn in body["messages"]:
            blocks = turn["content"] if isinstance(turn["content"], list) else []
            results = [block for block in blocks if block["type"] == "tool_result"]
            turns += [{"role": "tool", "content": block["content"]} for block in results]
            turns += [turn] if len(results) < len(blocks) or not blocks else []
        return self._chat_ids(turns, {})

    def pool(self, body: JsonObject) -> JsonObject:
        if "messages" in body:
            prompts = [self._chat_ids(body["messages"], {"add_generation_prompt": False, **body})]
        else:
            prompts = self._plain_ids(body["input"], body)
        vectors = [{"index": index, "embedding": [0.0]} for index in range(len(prompts))]
        return {"data": vectors, "usage": self.usage(prompts)}

    def usage(self, prompts: list[list[int]]) -> JsonObject:
        _check_length(max(map(len, prompts)), self.max_model_len)
        tokens = sum(map(len, prompts))
        return {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}

    def _plain_ids(self, given: Any, body: JsonObject) -> list[list[int]]:
        items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        special = body.get("add_special_tokens", True)
        return [
            self._text_ids(one, special, body) if isinstance(one, str) else self._cut(one, body)
            for one in items
        ]

    def _text_ids(self, text: str, special: bool, body: JsonObject) -> list[int]:
        if body.get(_CUT) is not None and (side := body.get("truncation_side")):
            kept = self.max_model_len * _LONGEST_VOCABULARY_ENTRY
            text = text[-kept:] if side == "left" else text[:kept]
        backend = self.tokenizer.backend_tokenizer  # it rejects a lone surrogate, as in vLLM
        return self._cut(backend.encode_batch_fast([text], add_special_tokens=special)[0].ids, body)

    def _cut(self, ids: list[int], body: JsonObject) -> list[int]:
        if body.get(_CUT) is None:
            return ids
        keep = self.max_model_len if int(body[_CUT]) < 0 else int(body[_CUT])
        return ids[:keep] if body.get("truncation_side") == "right" else ids[-keep:]

    def _chat_ids(self, messages: list[JsonObject], body: JsonObject) -> list[int]:
        turns = [
            {
                **turn,
                "role": "system" if turn["role"] == "developer" else turn["role"],
                "content": self.content_text(turn.get("content")),
            }
            for turn in messages
        ]
        if any(turn["role"] == "developer" for turn in messages):
            said = "\n\n".join(one["content"] for one in turns if one["role"] == "system")
            turns = [{"role": "system", "content": said}] + [
                turn for turn in turns if turn["role"] != "system"
            ]
        text = self.tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
        )
        return self._text_ids(text, body.get("add_special_tokens", False), body)

    def content_text(self, content: Any) -> str:
        if isinstance(content, list):
            return "\n".join(part["text"] for part in content if part.get("text"))
        return content or ""


def _check_length(tokens: int, limit: int) -> None:
    if tokens > limit:
        said = f"This model's maximum context length is {limit} tokens; the prompt has {tokens}."
        raise Rejected(said, param="input_tokens")


if __name__ == "__main__":
    simulated = SimulatedVllm(load_pretrained(MODEL), int((sys.argv[2:] or ["40960"])[0]))
    web.run_app(simulated.application(), host="127.0.0.1", port=int(sys.argv[1]), print=None)
