"""An ACP agent for faults that the real ones can't be made to have. Its prompt says what to do."""

import json
import sys
import time
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def say(text):
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send(method="session/update", params={"sessionId": "s", "update": update})


def ask():
    call = {"toolCallId": "c", "title": "Deploy", "rawInput": {"command": "deploy"}}
    kinds = ["allow_always", "allow_once", "reject_once"]
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    params = {"sessionId": "s", "toolCall": call, "options": options}
    send(id="ask", method="session/request_permission", params=params)
    say(json.loads(input())["result"]["outcome"]["optionId"] + " ")


def take(prompt):
    if prompt == "crash":
        sys.exit("out of memory")
    if prompt == "hang":
        Path("work.txt").write_text("half\n")
        say("working")
        time.sleep(600)
    if prompt == "ask twice":
        ask()
        ask()
    if prompt in ("refusal", "max_tokens", "max_turn_requests", "cancelled"):
        say("so far")
        return prompt
    if prompt != "nothing":
        say(f"heard \ud83d {prompt}")
    return "end_turn"


for line in sys.stdin:
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            print("a banner that is no JSON", flush=True)
            send(id=request["id"], result={"protocolVersion": 1})
        case "session/new" if "logged-out" in sys.argv:
            send(id=request["id"], error={"code": -32000, "message": "Authentication required"})
        case "session/new":
            send(id=request["id"], result={"sessionId": "s"})
        case "session/prompt":
            reason = take(request["params"]["prompt"][0]["text"])
            send(id=request["id"], result={"stopReason": reason})
