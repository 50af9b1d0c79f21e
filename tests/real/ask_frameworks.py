"""Run in .venv-clients: ask through LiteLLM and LangChain, and print what each raises."""

import json
import os
import sys

# LiteLLM would otherwise download these.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True")

import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI


def with_litellm(base, key, messages, fields, provider):
    address = base if provider == "anthropic" else f"{base}/v1"
    extra = {"max_tokens": 5} if provider == "anthropic" else {"extra_body": fields}
    litellm.completion(
        f"{provider}/smol", messages, api_base=address, api_key=key, max_retries=0, **extra
    )


def with_langchain(base, key, messages, fields):
    model = ChatOpenAI(
        model="smol", base_url=f"{base}/v1", api_key=key, max_retries=0, extra_body=fields
    )
    model.invoke(messages)


def outcome(call, *arguments):
    try:
        call(*arguments)
    except (litellm.ContextWindowExceededError, ContextOverflowError):
        return "overflow"
    except Exception as error:
        return f"error {getattr(error, 'status_code', error)}"
    return "answer"


litellm.suppress_debug_info = True
for line in sys.stdin:
    request = json.loads(line)
    providers = ["openai", "hosted_vllm"] + ([] if request[3] else ["anthropic"])
    outcomes = [outcome(with_litellm, *request, provider) for provider in providers]
    print(json.dumps([*outcomes, outcome(with_langchain, *request)]), flush=True)
