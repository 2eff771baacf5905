"""Deep agents."""

import time
from dataclasses import dataclass

from deepagents import create_deep_agent
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from pydantic import BaseModel
from script import Scripted


@dataclass
class Context:
    team: str = "none"


class Forecast(BaseModel):
    metres: float


@tool
def deploy(to: str, runtime: ToolRuntime) -> str:
    """Deploys the site."""
    print("deploying, with no line's end", end="")
    runtime.stream_writer({"deploying": to})
    return f"deployed to {to} for {runtime.context.team}"


@tool
def mark(log: str, step: int) -> str:
    """Notes that a step ran."""
    with open(log, "a") as file:
        file.write(f"{step}\n")
    time.sleep(0.03)
    return str(step)


deep = create_deep_agent(
    Scripted(), tools=[deploy, mark], interrupt_on={"deploy": True}, context_schema=Context
)
structured = create_deep_agent(Scripted(), response_format=ToolStrategy(Forecast))
supervisor = create_deep_agent(
    Scripted(), subagents=[{"name": "deep", "description": "Works.", "graph_id": "deep"}]
)
