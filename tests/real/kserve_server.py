"""Run in .venv-kserve: KServe's own routes and chat adapter, over a model that only counts.

Its answer is the `max_tokens` that reached it. Like KServe's Hugging Face backend, it renders a
chat to text and then tokenizes that with special tokens on.
"""

import sys

import uvicorn
from kserve import ModelRepository
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.openai import ChatPrompt, OpenAIChatAdapterModel
from kserve.protocol.rest.openai.types import Completion, CompletionChoice, UsageInfo
from kserve.protocol.rest.server import RESTServer
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


class CountingModel(OpenAIChatAdapterModel):
    def apply_chat_template(self, request):
        prompt = tokenizer.apply_chat_template(
            request.messages, tokenize=False, add_generation_prompt=True
        )
        return ChatPrompt(prompt=prompt)

    async def create_completion(self, request, raw_request=None, context=None):
        if request.prompt == "unload":
            self.ready = False
        tokens = len(tokenizer.encode(request.prompt))
        choice = CompletionChoice(index=0, text=str(request.max_tokens), finish_reason="length")
        return Completion(model=self.name, choices=[choice], usage=UsageInfo(prompt_tokens=tokens))


models = ModelRepository()
models.update(CountingModel("smol"))
# KServe's own start-up would listen on every interface.
RESTServer("", DataPlane(models), ModelRepositoryExtension(models), 0).create_application()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]))
