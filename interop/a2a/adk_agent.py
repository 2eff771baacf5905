"""A real ADK agent with a tool, under a scripted model: `adk_agent.py PORT`."""

import sys

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types


def tide(port: str) -> str:
    """Gives the height of the tide."""
    return f"3.5 m at {port}"


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for content in llm_request.contents for part in content.parts]
        results = [
            part.function_response.response["result"] for part in parts if part.function_response
        ]
        if parts[-1].function_response:
            reply = [types.Part(text="Hmm.", thought=True), types.Part(text=", ".join(results))]
        else:
            reply = [types.Part.from_function_call(name="tide", args={"port": parts[-1].text})]
        yield LlmResponse(content=types.Content(role="model", parts=reply))


port = int(sys.argv[1])
agent = LlmAgent(name="tides", model=Scripted(model="scripted"), tools=[tide])
uvicorn.run(to_a2a(agent, port=port), host="127.0.0.1", port=port, log_level="warning")
