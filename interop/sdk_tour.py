"""Uses a server through the real Python SDK, and prints what it saw as JSON.

Ids and times are left out, so that two servers that behave alike print the same.
"""

import json
import sys
import time
import uuid

import httpx
from langgraph_sdk import get_sync_client

client = get_sync_client(url=sys.argv[1], api_key=None)
threads, runs = client.threads, client.runs
seen = {}


def say(text):
    return {"messages": [{"role": "user", "content": text}]}


def texts(values):
    return [[message["type"], message["content"]] for message in values["messages"]]


def status_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except httpx.HTTPStatusError as error:
        return error.response.status_code
    return 200


def new_thread(**options):
    return threads.create(**options)["thread_id"]


def busy_thread(seconds):
    """A thread, and a run on it that has stored its input."""
    thread = new_thread()
    run = runs.create(thread, "worker", input=say(f"sleep: {seconds}"))["run_id"]
    while not threads.get_state(thread)["values"].get("messages"):
        time.sleep(0.05)
    return thread, run


def brief(part):
    if part.event == "metadata":
        return ["metadata", sorted(part.data)]
    if part.event == "messages":
        return ["messages", part.data[0]["content"], part.data[1]["langgraph_node"]]
    if part.event == "error":
        return ["error", part.data["message"]]
    if "__interrupt__" in part.data:
        return [part.event, part.data["__interrupt__"][0]["value"]]
    return [part.event, texts(part.data.get("model", part.data))]


def tour_assistants():
    found = client.assistants.search(graph_id="worker")
    seen["assistants"] = [[each["assistant_id"], each["name"]] for each in found]
    seen["assistant"] = client.assistants.get(found[0]["assistant_id"])["graph_id"]
    seen["by assistant id"] = texts(runs.wait(None, found[0]["assistant_id"], input=say("hi")))


def tour_threads():
    group, own = str(uuid.uuid4()), str(uuid.uuid4())
    made = threads.create(thread_id=own.upper(), metadata={"group": group, "n": {"a": 0}})
    seen["new thread"] = [made["thread_id"] == own, made["status"], made["values"]]
    seen["again"] = status_of(threads.create, thread_id=own)
    seen["do nothing"] = threads.create(thread_id=own, if_exists="do_nothing")["metadata"]["n"]
    seen["empty state"] = {key: threads.get_state(own)[key] for key in ("values", "next", "tasks")}
    seen["patched"] = sorted(threads.update(own, metadata={"more": 1})["metadata"])
    for n in (1, 2):
        new_thread(metadata={"group": group, "n": {"a": n}})
    page = threads.search(
        metadata={"group": group}, sort_by="created_at", sort_order="asc", offset=1, limit=5
    )
    seen["search"] = [each["metadata"]["n"] for each in page]
    seen["nested"] = len(threads.search(metadata={"group": group, "n": {"a": 2}}))
    seen["select"] = threads.search(ids=[own], select=["status"])
    threads.delete(own)
    seen["deleted"] = [status_of(threads.get, own), threads.count(metadata={"group": group})]


def tour_runs():
    thread = new_thread()
    run = runs.create(
        thread, "worker", input=say("héllo 🦀"), metadata={"mine": 1}, context={"a": 1}
    )
    seen["created"] = [run["status"], run["metadata"]["mine"], run["multitask_strategy"]]
    values = runs.join(thread, run["run_id"])
    seen["joined"] = [texts(values), [sorted(message) for message in values["messages"]]]
    seen["thread"] = [threads.get(thread)["status"], texts(threads.get(thread)["values"])]
    seen["state"] = [texts(threads.get_state(thread)["values"]), threads.get_state(thread)["next"]]
    seen["history"] = [texts(state["values"]) for state in threads.get_history(thread, limit=2)]
    seen["cancel finished"] = status_of(runs.cancel, thread, run["run_id"])

    failed = runs.wait(thread, "worker", input=say("fail: no paper"), raise_error=False)
    seen["failed"] = [failed["__error__"]["message"], threads.get(thread)["error"]["message"]]
    seen["listed"] = [each["status"] for each in runs.list(thread)]
    seen["filtered"] = len(runs.list(thread, status="error"))
    runs.delete(thread, run["run_id"])
    seen["run deleted"] = status_of(runs.get, thread, run["run_id"])
    seen["no graph"] = status_of(runs.create, thread, "nothing", input=say("x"))
    missing = str(uuid.uuid4())
    seen["no thread"] = status_of(runs.create, missing, "worker", input=say("x"))
    seen["made"] = texts(runs.wait(missing, "worker", input=say("x"), if_not_exists="create"))


def tour_questions():
    thread = new_thread()
    asked = runs.wait(thread, "worker", input=say("ask: which?"))["__interrupt__"][0]
    seen["asked"] = [asked["value"], threads.get(thread)["status"], runs.list(thread)[0]["status"]]
    seen["open"] = [each["value"] for each in threads.get_state(thread)["interrupts"]]
    seen["answered"] = texts(runs.wait(thread, "worker", command={"resume": {asked["id"]: "this"}}))


def tour_strategies():
    for strategy in ("enqueue", "interrupt", "rollback"):
        thread, _ = busy_thread(2 if strategy == "enqueue" else 600)
        values = runs.wait(thread, "worker", input=say("next"), multitask_strategy=strategy)
        seen[strategy] = [texts(values), [each["status"] for each in runs.list(thread)]]
    thread, run = busy_thread(600)
    seen["reject"] = status_of(
        runs.create, thread, "worker", input=say("x"), multitask_strategy="reject"
    )
    runs.cancel(thread, run, wait=True)
    seen["cancelled"] = [runs.get(thread, run)["status"], threads.get(thread)["status"]]


def tour_streams():
    modes = ["values", "updates", "messages-tuple"]
    for text in ("hi", "ask: well?", "fail: oops"):
        parts = runs.stream(new_thread(), "worker", input=say(text), stream_mode=modes)
        seen[f"stream {text}"] = [brief(part) for part in parts]
    seen["stateless"] = [brief(part) for part in runs.stream(None, "worker", input=say("hi"))]
    thread = new_thread()
    # langgraph dev gives events of one millisecond the same id, and skips them on a rejoin.
    parts = list(runs.stream(thread, "worker", input=say("sleep: 1"), stream_resumable=True))
    rest = runs.join_stream(thread, parts[0].data["run_id"], last_event_id=parts[1].id)
    seen["rejoined"] = [brief(part) for part in rest]


for tour in (
    tour_assistants,
    tour_threads,
    tour_runs,
    tour_questions,
    tour_strategies,
    tour_streams,
):
    tour()
print(json.dumps(seen))
