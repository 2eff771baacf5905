"""Real deep agents and LangChain agents, under a model that does what its task spells out."""

import json

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from pydantic import BaseModel


class Obedient(BaseChatModel):
    """Makes the calls that a task lists as `[[NAME, ARGS], ...]`, then repeats their results."""

    @property
    def _llm_type(self):
        return "obedient"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        last = messages[-1]
        if last.type == "human" and last.text.startswith("["):
            calls = [
                {"id": f"call_{len(messages)}_{place}", "name": name, "args": args}
                for place, (name, args) in enumerate(json.loads(last.text))
            ]
            reply = AIMessage("Let me look first.", tool_calls=calls)
        else:
            reply = AIMessage(" | ".join(each.text for each in messages if each.type == "tool"))
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Forecast(BaseModel):
    metres: float


@tool
def deploy(to: str) -> str:
    """Deploys the site."""
    return f"deployed to {to}"


printed = set()


@tool
def jam_once(job: str) -> str:
    """Fails the first time that it gets a job."""
    if job not in printed:
        printed.add(job)
        raise OSError("the printer jammed")
    return "printed"


deep = create_deep_agent(Obedient(), tools=[deploy, jam_once], interrupt_on={"deploy": True})
structured = create_deep_agent(Obedient(), response_format=ToolStrategy(Forecast))
per_call = create_agent(
    Obedient(),
    tools=[deploy],
    middleware=[HumanInTheLoopMiddleware({"deploy": True}, interrupt_mode="per_call")],
)
