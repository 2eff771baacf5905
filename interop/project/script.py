"""A model that follows the plan which it is given, and streams its words."""

import json
import re

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk


class Scripted(BaseChatModel):
    """A plan is a list of turns, each a list of `[NAME, ARGS]`. Then it repeats their results."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, *args, **kwargs):
        start = max(place for place, each in enumerate(messages) if each.type == "human")
        task, since = messages[start].text, messages[start + 1 :]
        plan = json.loads(task) if task.startswith("[[") else []
        turn = sum(each.type == "ai" for each in since)
        results = " | ".join(each.text for each in since if each.type == "tool")
        text = "Let me look." if turn < len(plan) else f"Done: {results or task}"
        for word in re.findall(r"\s*\S+", text):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        for place, (name, given) in enumerate(plan[turn] if turn < len(plan) else []):
            call = {"id": f"call_{len(messages)}_{place}", "name": name, "args": json.dumps(given)}
            chunk = AIMessageChunk("", tool_call_chunks=[call | {"index": place}])
            yield ChatGenerationChunk(message=chunk)
