"""Run in .venv-programs: one tool-using program on each framework, written as its manual would."""

import os
import sys
from typing import Annotated

import agents
import langchain.agents
import pydantic_ai
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

MODEL, TOLD, TASK = sys.argv[1], "You work in a terminal.", "Read notes.txt."


class Limits(BaseModel):
    """What a command may use."""

    seconds: int = Field(10, description="The time that it may take.")


def exec_command(
    cmd: Annotated[str, Field(description="The command line.")], limits: Limits | None = None
) -> str:
    """Run a command, and give its output."""
    return "It rained."


def with_the_agents_sdk(api):
    agents.set_tracing_disabled(True)
    agents.set_default_openai_api(api)
    tools = [agents.function_tool(exec_command)]
    agent = agents.Agent(name="Reader", instructions=TOLD, model=MODEL, tools=tools)
    return agents.Runner.run_sync(agent, TASK).final_output


def with_pydantic_ai(api):
    model = OpenAIResponsesModel(MODEL) if api == "responses" else OpenAIChatModel(MODEL)
    return pydantic_ai.Agent(model, instructions=TOLD, tools=[exec_command]).run_sync(TASK).output


def with_langchain(api):
    model = ChatOpenAI(
        model=MODEL, base_url=os.environ["OPENAI_BASE_URL"], use_responses_api=api == "responses"
    )
    agent = langchain.agents.create_agent(model, [tool(exec_command)], system_prompt=TOLD)
    return agent.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"][-1].text


for line in sys.stdin:
    program, api = line.split()
    print(globals()[program](api), flush=True)
