"""A simulated vLLM, with the routes that the demo needs: a real tokenizer, and canned answers.

The tests extend it. It shares no counting code with the proxy, so that each checks the other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from admission.core.jsonbody import JsonObject

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANNED = "This answer is canned: the model is simulated."

# By path. Each makes a reply of a request's body.
Routes = dict[str, Callable[[JsonObject], JsonObject]]


class SimulatedVllm:
    def __init__(self, tokenizer: Any, max_model_len: int, model: str = MODEL) -> None:
        self.tokenizer = tokenizer
        self.max_model_len = max_model_len
        self.model = model

    def pages(self) -> dict[str, JsonObject]:
        card = {"id": self.model, "owned_by": "vllm", "root": MODEL}
        listed = {"data": [{**card, "max_model_len": self.max_model_len}]}
        return {"/health": {}, "/version": {"version": "0.32.0"}, "/v1/models": listed}

    def posts(self) -> Routes:
        return {
            "/tokenize": self.tokenize,
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
            **dict.fromkeys(("/v1/completions", "/v1/chat/completions"), self.generate),
        }

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if answer := self.posts().get(request.path):
            return web.json_response(answer(await request.json()))
        page = self.pages().get(request.path)
        return web.json_response(page or {}, status=404 if page is None else 200)

    def prompts(self, body: JsonObject) -> list[list[int]]:
        render = partial(self.tokenizer.apply_chat_template, add_generation_prompt=True)
        turns = [{"content": "", **turn} for turn in body.get("messages", ())]
        text = render(turns, tokenize=False) if turns else body["prompt"]
        return [self.tokenizer.encode(text)]

    def tokenize(self, body: JsonObject) -> JsonObject:
        (ids,) = self.prompts(body)
        reply = {"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids}
        spelled = body.get("return_token_strs") and self.tokenizer.convert_ids_to_tokens(ids)
        return reply | {"token_strs": spelled}

    def generate(self, body: JsonObject) -> JsonObject:
        labels = body.get("logprob_token_ids") or []
        odds = {f"token_id:{token}": -1.0 - rank for rank, token in enumerate(labels)}
        content = {"text": CANNED, "message": {"role": "assistant", "content": CANNED}}
        choice = {
            "index": 0,
            **content,
            "logprobs": {"top_logprobs": [odds]},
            "finish_reason": "stop",
        }
        return {"choices": [choice], "usage": self.usage(self.prompts(body))}

    def usage(self, prompts: list[list[int]]) -> JsonObject:
        tokens = sum(map(len, prompts))
        return {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
