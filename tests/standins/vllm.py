"""vLLM 0.32: the demo's simulator, with the other routes, and the cuts that a request can allow."""

import json

from admission.testing.simulator import CANNED, MODEL, SimulatedVllm
from tests.standins.base import Rejected, StandIn, messages_reply, openai_reply, responses_reply
from tests.support.servers import tokenizer

BERT = "sentence-transformers/all-MiniLM-L6-v2"
_BILLING = "x-anthropic-billing-header"
_CUT = "truncate_prompt_tokens"
_LONGEST_VOCABULARY_ENTRY = 81
_SHAPES = [("query", "documents"), ("queries", "documents"), ("queries", "items")]
_SHAPES += [("data_1", "data_2"), ("text_1", "text_2")]


class Vllm(StandIn, SimulatedVllm):
    switches = ((_CUT, -1), ("truncation", "auto"))

    def __init__(self, max_model_len=8192, template=None):
        SimulatedVllm.__init__(self, tokenizer(MODEL), max_model_len, "smol")
        StandIn.__init__(self, max_model_len)
        self.version = "0.32.0"
        self.template = template
        # The length of each prompt that it has run.
        self.ran = []

    def counted(self):
        """The calls to /tokenize, but for those that render a skeleton."""
        return [
            seen for seen in self.received("/tokenize") if b"return_token_strs" not in seen.body
        ]

    def pages(self):
        return super().pages() | {"/version": {"version": self.version}}

    def posts(self):
        return super().posts() | {
            "/v1/chat/completions/batch": self._batch,
            "/v1/responses": self._respond,
            "/v1/messages": self._message,
            "/v1/messages/count_tokens": self._count_message,
            **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), self.pool),
        }

    def error(self, rejected):
        kind = "NotFoundError" if rejected.status == 404 else "BadRequestError"
        said = {"message": str(rejected), "type": kind, "param": rejected.param}
        return {"error": {**said, "code": rejected.status}}

    def json_route(self, answer):
        def checked(body):
            if body.get("model") not in (None, "", self.model):
                raise Rejected(f"The model `{body['model']}` does not exist.", 404, "model")
            reply, named = answer(body), {"id": "simulated", "model": self.model, "created": 0}
            return named | reply if isinstance(reply, dict) else reply

        return super().json_route(answer and checked)

    def prompts(self, body):
        if "messages" in body:
            return [self.chat_ids(body["messages"], body)]
        return self._plain_ids(body["prompt"], body)

    def tokenize(self, body):
        reply = super().tokenize(body | {_CUT: None})
        _check_length(reply["count"], max(2 * self.max_model_len, 131072))
        return reply

    def generate(self, body):
        reply = super().generate(body)
        if body.get("stream"):
            return openai_reply(body, reply["usage"]["prompt_tokens"], said=CANNED)
        if "prompt" in body:
            reply["choices"][0]["finish_reason"] = "length"
        else:
            labels = body.get("logprob_token_ids") or []
            odds = [{"token": f"token_id:{token}", "logprob": -1.0} for token in labels]
            reply["choices"][0]["logprobs"] = (
                {"content": [{"top_logprobs": odds}]} if odds else None
            )
        return reply

    def pool(self, body):
        if "messages" in body:
            prompts = [self.chat_ids(body["messages"], {"add_generation_prompt": False, **body})]
        else:
            prompts = self._plain_ids(body["input"], body)
        vectors = [{"index": index, "embedding": [0.0]} for index in range(len(prompts))]
        return {"data": vectors, "usage": self.usage(prompts)}

    def usage(self, prompts):
        _check_length(max(map(len, prompts)), self.max_model_len)
        self.ran += map(len, prompts)
        return super().usage(prompts)

    def _batch(self, body):
        body = body | {_CUT: None} if body.get(_CUT) == -1 else body
        prompts = [self.chat_ids(messages, body) for messages in body["messages"]]
        choice = {"message": {"role": "assistant", "content": CANNED}, "finish_reason": "stop"}
        return {"choices": [choice] * len(prompts), "usage": self.usage(prompts)}

    def _respond(self, body):
        given = body["input"]
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if body.get("instructions"):
            turns = [{"role": "system", "content": body["instructions"]}, *turns]
        cut = {} if body.get("truncation", "disabled") == "disabled" else {_CUT: -1}
        tokens = self.usage([self.chat_ids(turns, cut)])["prompt_tokens"]
        return responses_reply(body, tokens, said=CANNED)

    def _message(self, body):
        tokens = self.usage([self._message_ids(body)])["prompt_tokens"]
        return messages_reply(body, tokens, said=CANNED)

    def _count_message(self, body):
        tokens = len(self._message_ids(body))
        _check_length(tokens, self.max_model_len)
        return {"input_tokens": tokens}

    def _message_ids(self, body):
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
        return self.chat_ids(turns, {})

    def _plain_ids(self, given, body):
        items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        special = body.get("add_special_tokens", True)
        return [
            self._text_ids(one, special, body) if isinstance(one, str) else self.cut(one, body)
            for one in items
        ]

    def _text_ids(self, text, special, body):
        if body.get(_CUT) is not None and (side := body.get("truncation_side")):
            kept = self.max_model_len * _LONGEST_VOCABULARY_ENTRY
            text = text[-kept:] if side == "left" else text[:kept]
        backend = self.tokenizer.backend_tokenizer  # it rejects a lone surrogate, as in vLLM
        return self.cut(backend.encode_batch_fast([text], add_special_tokens=special)[0].ids, body)

    def cut(self, ids, body):
        if body.get(_CUT) is None:
            return ids
        # A prompt that generates leaves room for a token of output.
        fits = self.max_model_len - bool(body.keys() & {"prompt", "messages"} or len(body) == 1)
        keep = fits if int(body[_CUT]) < 0 else int(body[_CUT])
        self.cuts += len(ids) > keep
        return ids[:keep] if body.get("truncation_side") == "right" else ids[-keep:]

    def chat_ids(self, messages, body):
        turns = [self._turn(turn) for turn in messages]
        if any(turn["role"] == "developer" for turn in messages):
            told = (self.content_text(one["content"]) for one in turns if one["role"] == "system")
            system = self._turn({"role": "system", "content": "\n\n".join(told)})
            turns = [system, *(turn for turn in turns if turn["role"] != "system")]
        text = self.tokenizer.apply_chat_template(
            turns,
            chat_template=self.template,
            tokenize=False,
            tools=body.get("tools"),
            documents=(body.get("chat_template_kwargs") or {}).get(
                "documents", body.get("documents")
            ),
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
        )
        return self._text_ids(text, body.get("add_special_tokens", False), body)

    def _turn(self, turn):
        role, content = turn["role"], turn.get("content")
        made = {**turn, "role": "system" if role == "developer" else role}
        if role != "assistant":
            made = {key: made[key] for key in ("role", "name", "tool_call_id") if key in made}
        elif self.template:
            made["reasoning_content"] = turn.get("reasoning") or turn.get("reasoning_content")
            made["tool_calls"] = [_parsed(call) for call in turn.get("tool_calls") or ()]
        if "in m['content']" in (self.template or ""):  # vLLM, too, looks for a loop over the parts
            parts = (
                content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
            )
            return made | {"content": parts}
        return made | {"content": self.content_text(content)}

    def content_text(self, content):
        """An image takes more tokens the larger it is, as with a vision model."""
        if not isinstance(content, list):
            return content or ""
        sizes = [len(part["image_url"]["url"]) // 16 for part in content if "image_url" in part]
        slots = "".join(f"<filename>{'<gh_stars>' * size}<filename>" for size in sizes)
        return slots + "\n".join(part["text"] for part in content if part.get("text"))


class Scorer(Vllm):
    """It also scores and embeds, in each of the ways that real ones were seen to bill."""

    def __init__(self, method, max_model_len=256, model=BERT):
        super().__init__(max_model_len)
        self.tokenizer = tokenizer(model)
        self.method = method
        self.max_embed_len = max_model_len

    def posts(self):
        scoring = "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"
        own = {"/v2/embed": self._embed, "/invocations": self._invoke}
        return super().posts() | dict.fromkeys(scoring, self._score) | own

    def restart(self, max_model_len):
        self.max_model_len = self.max_embed_len = max_model_len

    def pool(self, body):
        keep = body.get(_CUT)
        if keep is not None and keep > self.max_embed_len:
            raise Rejected(f"{_CUT} cannot be over max_model_len = {self.max_embed_len}")
        return super().pool(body | {_CUT: self.max_embed_len} if keep == -1 else body)

    def _invoke(self, body):
        return self.pool(body) if "input" in body else self._score(body)

    def _embed(self, body):
        prefix = {None: "", "query": "the query: "}.get(body.get("input_type"))
        if prefix is None:
            raise Rejected("Unsupported input_type")
        cut = {} if body.get("truncate") == "NONE" else {_CUT: -1}
        usage = self.pool({"input": [prefix + text for text in body["texts"]], **cut})["usage"]
        billed = {"input_tokens": usage["prompt_tokens"], "image_tokens": 0}
        return {"meta": {"billed_units": billed}}

    def _score(self, body):
        shape = next(shape for shape in _SHAPES if body.keys() >= set(shape))
        queries, documents = (
            [body[key]] if isinstance(body[key], str) else body[key] for key in shape
        )
        pairs = [(queries[index % len(queries)], one) for index, one in enumerate(documents)]
        encode = self.tokenizer.encode
        prompts = {
            "apart": lambda: [encode(text) for text in queries + documents],
            "paired": lambda: [encode(query, document or None) for query, document in pairs],
            "joined": lambda: [encode(query + document) for query, document in pairs],
            "unknown": lambda: [encode(" ".join(queries + documents))],
        }[self.method]()
        return {"usage": self.usage([self.cut(ids, body) for ids in prompts])}


def _parsed(call):
    """Arguments that are no JSON object reach the template as an empty one."""
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        arguments = {}
    arguments = arguments if isinstance(arguments, dict) else {}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _check_length(tokens, limit):
    if tokens > limit:
        said = f"This model's maximum context length is {limit} tokens; the prompt has {tokens}."
        raise Rejected(said, param="input_tokens")
