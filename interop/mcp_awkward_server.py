"""An MCP server on stdio that speaks only the 2026-07-28 revision, and has awkward tools."""

import json
import sys
import time


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(params):
    if params["name"] == "stuck":
        return None
    if params["name"] == "slow":
        token = params["_meta"]["progressToken"]
        for step in range(15):
            time.sleep(0.2)
            progress = {"progressToken": token, "progress": step}
            send({"method": "notifications/progress", "params": progress})
    return {"content": [{"type": "text", "text": "cut \ud83d"}]}


CACHING = {"ttlMs": 0, "cacheScope": "private"}
NAMES = ["stuck", "slow", "web_search", "unwanted"]
METHODS = {
    "server/discover": lambda _: {
        "supportedVersions": ["2026-07-28"],
        "capabilities": {"tools": {}},
        **CACHING,
    },
    "tools/list": lambda _: {
        "tools": [{"name": name, "inputSchema": {"type": "object"}} for name in NAMES],
        **CACHING,
    },
    "tools/call": call,
}

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] not in METHODS:
        send({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})
    elif (result := METHODS[request["method"]](request.get("params"))) is not None:
        send({"id": request["id"], "result": {"resultType": "complete", **result}})
