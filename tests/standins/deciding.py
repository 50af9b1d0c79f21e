"""A vLLM that serves decisions itself, with a prompt for each question or one for them all."""

import json

from tests.standins.base import Rejected
from tests.standins.vllm import Vllm


class Decider(Vllm):
    """As for Qwen3: each question is a chat. A field that it does not know is passed over."""

    def __init__(self, max_model_len=512):
        super().__init__(max_model_len)
        self.json_options = {"ensure_ascii": False}

    def posts(self):
        own = {"/v1/systemone": self._decide, "/v1/decisions": self._decide_for_openai}
        return super().posts() | own | {"/invocations": self._decide}

    def decisions(self):
        return self.received("/v1/systemone")

    def _decide(self, body):
        state = body["state"]
        if not isinstance(state, str):
            state = json.dumps(state, **self.json_options)
        if any("instruction" in question for question in body["questions"].values()):
            raise Rejected("unknown field(s) ['instruction']")
        prompts, written = self.read(state, body)
        billed = {"input_tokens": self.usage(prompts)["prompt_tokens"], "output_tokens": written}
        return {"answers": {name: {} for name in body["questions"]}, "usage": billed}

    def _decide_for_openai(self, body):
        state = body["input"]
        if isinstance(state, list):
            state = "\n\n".join(self.content_text(message["content"]) for message in state)
        return self._decide({"state": state, "questions": dict(enumerate(body["questions"]))})

    def read(self, state, body):
        instructions = body.get("instructions")
        system = [{"role": "system", "content": instructions}] if instructions else []
        images = [{"image_url": {"url": url}} for url in body.get("images", ())]
        prompts = []
        for question in body["questions"].values():
            content = [*images, {"text": f"{state}\n\nQuestion: {question}"}]
            prompts.append(self.chat_ids([*system, {"role": "user", "content": content}], {}))
        return prompts, len(prompts)


class JointDecider(Decider):
    """As for Clef: one prompt has every question, and the end of a long state is dropped."""

    def __init__(self, max_model_len=512, own_limit=None):
        super().__init__(max_model_len)
        self.own_limit = own_limit or max_model_len
        self.json_options = {"ensure_ascii": False, "separators": (",", ":"), "sort_keys": True}

    def read(self, state, body):
        fixed = self.tokenizer.encode(f"STATE:\nFIELDS: {body['questions']}")
        whole = self.tokenizer.encode(state)
        kept = whole[: self.own_limit - len(fixed)]
        if len(kept) < len(whole):
            self.cuts += 1
        return [fixed + kept], 0
