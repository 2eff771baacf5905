"""Runs a project's LangGraph graphs for asyncagent, which keeps their checkpoints.

Each line that comes in is `[kind, number, body]`, and each that goes out is
`[job, request, {kind: body}]`. A request that isn't 0 gets a `reply` with that number.
"""

# Whatever a graph raises is its run's outcome.
# ruff: noqa: BLE001

from __future__ import annotations

import asyncio
import base64
import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import gc
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

# The pipes move out of reach before any other code runs, so that a print goes to the log.
INBOUND, OUTBOUND = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.stdout = sys.stderr
OUTBOUND.write(b"\n")


def give_up(why: str) -> NoReturn:
    OUTBOUND.write(json.dumps([0, 0, {"broken": why}]).encode() + b"\n")
    OUTBOUND.flush()
    os._exit(1)


def missing(package: str) -> str:
    return f"install it with `{sys.executable} -m pip install {package}`"


def load_env(path: str) -> None:
    try:
        from dotenv.main import DotEnv
        from dotenv.parser import parse_stream
    except ImportError:
        give_up(f"reading {path} needs python-dotenv: {missing('python-dotenv')}")
    with open(path, "rb") as raw:
        if b"\0" in (text := raw.read()) or text.decode(errors="ignore").encode() != text:
            give_up(f"{path} isn't UTF-8: save it as UTF-8")
    with open(path, encoding="utf-8-sig") as file:
        for line in parse_stream(file):
            if line.error:
                give_up(f"{path}:{line.original.line}: write each line as NAME=value")
    values = DotEnv(path, encoding="utf-8-sig").dict()
    try:
        os.environ.update({name: value for name, value in values.items() if value is not None})
    except UnicodeEncodeError:
        give_up(f"{path} has letters that this locale lacks: set PYTHONUTF8=1")


PROJECT = json.loads(INBOUND.readline())
sys.path[:1] = PROJECT["paths"]
if PROJECT["env_file"]:
    load_env(PROJECT["env_file"])
os.environ["__LANGGRAPH_DEFER_LOOPBACK_TRANSPORT"] = "true"

try:
    import httpx
    import langgraph_sdk
    import orjson
    from langchain_core.runnables import RunnableConfig
    from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
    from langgraph.pregel import Pregel
    from langgraph.store.base import BaseStore
    from langgraph.types import Command
except ImportError as error:
    give_up(f"LangGraph 1.0 or later is needed ({error}): {missing('-U langgraph')}")

Reply = concurrent.futures.Future[Any]
MAX_LINE = 64 << 20
EDGE = "branch:to:"
SENDING = threading.Lock()
NUMBERS = itertools.count(1)
JOBS: dict[int, Job] = {}
WAITING: dict[int, Callable[[Any], None]] = {}
CURRENT: contextvars.ContextVar[Job] = contextvars.ContextVar("job")


def plain(value: Any) -> Any:
    """What stands in JSON for a value that it lacks."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump()
    if hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, (bytes, bytearray)):
        return base64.b64encode(value).decode()
    if isinstance(value, (set, frozenset, collections.deque, tuple)):
        return list(value)
    if isinstance(value, BaseException):
        return {"error": type(value).__name__, "message": str(value)}
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, timedelta_mode="float", fallback=lambda _: None)


def send(job: int, kind: str, body: Any, request: int = 0) -> None:
    message = (job, request, {kind: body})
    try:
        line = orjson.dumps(message, plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        # A lone surrogate, or an integer past 64 bits.
        line = json.dumps(message, default=plain, allow_nan=False).encode()
    if len(line) >= MAX_LINE:
        raise OverflowError("a state or an event is larger than the limit of 64 MiB")
    with SENDING:
        OUTBOUND.write(line + b"\n")
        OUTBOUND.flush()


class Stopped(BaseException):
    """Ends a thread of a run that was stopped. A graph's `except Exception` lets it pass."""


class Job:
    """One run, or one question about a graph."""

    has_seen_a_user = False

    def __init__(self, number: int, order: dict[str, Any]) -> None:
        self.number, self.order, self.is_stopped = number, order, False
        self.has_ended = False
        Job.has_seen_a_user |= bool(order.get("user"))
        self.spaces: dict[str, Any] = {"": order.get("stored")}
        self.replies: set[Reply] = set()
        self.threads: set[Reply] = set()
        self.task: asyncio.Task[Any] | None = None

    def ask(self, kind: str, body: Any) -> Reply:
        reply: Reply = concurrent.futures.Future()
        reply.set_running_or_notify_cancel()
        request = next(NUMBERS)

        def settle(value: Any) -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                reply.set_result(value)

        def forget(_: Reply) -> None:
            self.replies.discard(reply)
            del WAITING[request]

        WAITING[request] = settle
        self.replies.add(reply)
        reply.add_done_callback(forget)
        if self.is_stopped:
            self.break_off()
        else:
            try:
                send(self.number, kind, body, request)
            except OverflowError as error:
                reply.set_exception(error)
        return reply

    def break_off(self) -> None:
        for reply in list(self.replies):
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                reply.set_exception(Stopped())

    def stop(self) -> None:
        self.is_stopped = True
        if self.task:
            self.task.cancel()
        self.break_off()


class Threads(concurrent.futures.ThreadPoolExecutor):
    """Knows which run each thread works for, since cancelling a task leaves its thread going."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Reply:
        future = super().submit(contextvars.copy_context().run, work, *args, **kwargs)
        if job := CURRENT.get(None):
            job.threads.add(future)
            future.add_done_callback(job.threads.discard)
        return future


class Saver(BaseCheckpointSaver[int]):
    """Hands every checkpoint to the server, and reads them back from there."""

    def pack(self, value: Any) -> str:
        if type(value).__name__.startswith("_Transcript"):
            raise NotImplementedError("asyncagent doesn't support `TranscriptChannel`")
        kind, data = self.serde.dumps_typed(value)
        return f"{kind}:{base64.b64encode(data).decode()}"

    def unpack(self, text: str) -> Any:
        kind, _, data = text.rpartition(":")
        return self.serde.loads_typed((kind, base64.b64decode(data)))

    @staticmethod
    def place(config: RunnableConfig) -> tuple[Job, str]:
        settings = config["configurable"]
        job, space = settings.get("__job") or CURRENT.get(), settings.get("checkpoint_ns", "")
        is_ours = settings["thread_id"] == job.order["config"]["configurable"]["thread_id"]
        return job, space if is_ours else f"@{settings['thread_id']}|{space}"

    def fetch(self, config: RunnableConfig) -> Reply:
        job, space = self.place(config)
        if space not in job.spaces:
            return job.ask("get", space)
        known: Reply = concurrent.futures.Future()
        known.set_result(job.spaces[space])
        return known

    def as_tuple(self, config: RunnableConfig, stored: Any) -> CheckpointTuple | None:
        if stored is None:
            return None
        if config["configurable"].get("checkpoint_id") not in (None, stored["id"]):
            raise NotImplementedError("asyncagent keeps only a graph's latest checkpoint")
        checkpoint, metadata = self.unpack(stored["checkpoint"])
        values = {name: self.unpack(stored["values"][name]) for name in stored["has"]}
        return CheckpointTuple(
            at(config, stored["id"]),
            checkpoint | {"channel_values": values},
            metadata,
            stored["parent"] and at(config, stored["parent"]),
            [(task, name, self.unpack(value)) for task, name, value in stored["pending"]],
        )

    def as_history(self, stored: Any, channels: Sequence[str]) -> Any:
        found: dict[str, Any] = {name: {"writes": []} for name in channels}
        for name, history in found.items() if stored else ():
            writes = stored["history"].get(name, ())
            history["writes"] = [(task, name, self.unpack(value)) for task, value in writes]
            if name in stored["values"]:
                history["seed"] = self.unpack(stored["values"][name])
        return found

    def begin_put(self, config: RunnableConfig, checkpoint: Any, metadata: Any, new: Any) -> Reply:
        job, space = self.place(config)
        job.spaces.pop(space, None)
        rest = dict(checkpoint)
        values = rest.pop("channel_values")
        body = {
            "space": space,
            "head": {
                "id": checkpoint["id"],
                "parent": config["configurable"].get("checkpoint_id"),
                "checkpoint": self.pack([rest, metadata]),
                "has": list(values),
            },
            "values": {name: self.pack(values[name]) for name in new if name in values},
            "replayed": list(metadata.get("counters_since_delta_snapshot") or ()),
        }
        body["next"] = [] if space else next_nodes(values)
        return job.ask("put", body)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.as_tuple(config, self.fetch(config).result())

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.as_tuple(config, await settled(self.fetch(config)))

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return self.as_history(self.fetch(config).result(), channels)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Any:
        return self.as_history(await settled(self.fetch(config)), channels)

    def put(
        self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        self.begin_put(config, checkpoint, metadata, new_versions).result()
        return at(config, checkpoint["id"])

    async def aput(
        self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        reply = self.begin_put(config, checkpoint, metadata, new_versions)
        # The next checkpoint is waited for before any node runs.
        if metadata["source"] != "input" or reply.done():
            await settled(reply)
        return at(config, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        job, space = self.place(config)
        job.spaces.pop(space, None)
        packed = [
            (WRITES_IDX_MAP.get(name, place), name, self.pack(value))
            for place, (name, value) in enumerate(writes)
        ]
        after = config["configurable"]["checkpoint_id"]
        batch = {"after": after, "task": task_id, "path": task_path, "writes": packed}
        send(job.number, "writes", (space, batch))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)


def next_nodes(channels: dict[str, Any]) -> list[str]:
    """Those that an edge or a `Send` leads to. A node that joins several edges isn't among them."""
    named = [name.removeprefix(EDGE) for name in channels if name.startswith(EDGE)]
    return named + [sent.node for sent in channels.get("__pregel_tasks", ())]


def at(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    settings = config["configurable"]
    place = {"thread_id": settings["thread_id"], "checkpoint_ns": settings.get("checkpoint_ns", "")}
    return {"configurable": place | {"checkpoint_id": checkpoint_id}}


async def settled(reply: Reply) -> Any:
    return reply.result() if reply.done() else await asyncio.wrap_future(reply)


class NoStore(BaseStore):
    def batch(self, ops: Iterable[Any]) -> NoReturn:
        raise NotImplementedError(
            "asyncagent has no key-value store: compile the graph with a `store` of its own"
        )

    async def abatch(self, ops: Iterable[Any]) -> NoReturn:
        self.batch(ops)


class Loopback(httpx.AsyncBaseTransport):
    """Takes the requests of an SDK client that has no `url` to the server."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (job := CURRENT.get(None)) is None:
            raise RuntimeError("a client with no `url` works only inside a run")
        if job.has_ended and Job.has_seen_a_user:
            raise RuntimeError(
                "a client with no `url` acts for its run's user, and that run is over"
            )
        number, loop = next(NUMBERS), asyncio.get_running_loop()
        pieces: asyncio.Queue[Any] = asyncio.Queue()
        call = {
            "user": job.order.get("user"),
            "method": request.method,
            "path": request.url.raw_path.decode(),
            "headers": [pair for pair in request.headers.multi_items() if pair[0] != "host"],
            "body": (await request.aread()).decode(),
        }

        def hear(piece: Any) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        class Body(httpx.AsyncByteStream):
            async def __aiter__(self) -> AsyncIterator[bytes]:
                while piece := await pieces.get():
                    if isinstance(piece, dict):
                        raise httpx.ReadError(piece["error"])
                    yield base64.b64decode(piece)

            async def aclose(self) -> None:
                del WAITING[number]
                send(0, "hang_up", None, number)

        WAITING[number] = hear
        try:
            send(0, "call", call, number)
            status, headers = await pieces.get()
        except BaseException:
            await Body().aclose()
            raise
        return httpx.Response(status, headers=headers, stream=Body())


SAVER, STORE = Saver(), NoStore()


def prepare(graph: Any, name: str) -> Any:
    graph = graph if isinstance(graph, Pregel) or not hasattr(graph, "compile") else graph.compile()
    if not isinstance(graph, Pregel):
        raise TypeError(f"`{name}` is a {type(graph).__name__}, and not a graph or its factory")
    if isinstance(graph.checkpointer, BaseCheckpointSaver):
        raise TypeError(f"`{name}` has a `checkpointer`: remove it, as the server brings its own")
    named = name if graph.name == "LangGraph" else graph.name
    return graph.copy({"checkpointer": SAVER, "store": graph.store or STORE, "name": named})


@functools.cache
def module_at(source: str) -> Any:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    name = os.path.relpath(source).removesuffix(".py").replace(os.sep, "__").replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, source)
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == source:
        return sys.modules[name]
    if spec is None or spec.loader is None or not os.path.isfile(source):
        give_up(f"there is no file {source}")
    name += "_graph" * (name in sys.modules)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(name: str, source: str, variable: str) -> Any:
    try:
        found = vars(module_at(source)).get(variable)
        if found is None:
            give_up(f"{source} has no `{variable}`")
        return found if callable(found) and not isinstance(found, Pregel) else prepare(found, name)
    except BaseException as error:
        said = "".join(traceback.format_exception(type(error), error, own_frames(error)))
        if isinstance(error, ModuleNotFoundError):
            said += f"Install what provides `{error.name}`. If the project does, {missing('-e .')}"
        give_up(f"the graph `{name}` can't be loaded:\n{said}")


def own_frames(error: BaseException) -> Any:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith("<"):
        frames = frames.tb_next
    return frames


async def graph_for(order: dict[str, Any], stack: contextlib.AsyncExitStack) -> Any:
    made = GRAPHS[order["graph"]]
    if isinstance(made, Pregel):
        return made
    given: dict[str, Any] = {}
    for name, parameter in inspect.signature(made).parameters.items():
        wants_runtime = "Runtime" in str(parameter.annotation)
        given[name] = runtime_for(order) if wants_runtime else order["config"]
    made = made(**given)
    made = await made if inspect.isawaitable(made) else made
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        made = await stack.enter_async_context(made)
    elif isinstance(made, contextlib.AbstractContextManager):
        made = stack.enter_context(made)
    return prepare(made, order["graph"])


def runtime_for(order: dict[str, Any]) -> Any:
    from langgraph_sdk.runtime import ServerRuntime

    running, reading = (kind.__origin__ for kind in ServerRuntime.__value__.__args__)
    if "describe" in order:
        return reading(access_context="assistants.read", store=STORE)
    return running(access_context="threads.create_run", store=STORE, context=order["context"])


@functools.lru_cache(maxsize=64)
def context_keys(schema: Any) -> Any:
    return getattr(schema, "model_fields", None) or getattr(schema, "__dataclass_fields__", None)


def describe(graph: Any, aspect: Any) -> Any:
    if aspect != "schemas":
        drawing = graph.get_graph(xray=aspect["drawing"]).to_json()
        for node in drawing["nodes"]:
            if isinstance(node.get("data"), dict):
                node["data"].pop("id", None)
        return drawing
    schemas = {}
    for name in ("input", "output", "context"):
        with contextlib.suppress(Exception):
            schemas[f"{name}_schema"] = getattr(graph, f"get_{name}_jsonschema")()
    return schemas


@contextlib.asynccontextmanager
async def telling_where_it_failed(job: Job, graph: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception:
        with contextlib.suppress(Exception):
            send(job.number, "next", (await graph.aget_state(job.order["config"])).next)
        raise


async def execute(job: Job, graph: Any) -> Any:
    order, outputs = job.order, graph.output_channels
    config, context = order["config"], order["context"]
    config["configurable"]["__job"] = job
    if keys := context_keys(graph.context_schema):
        context = {key: value for key, value in context.items() if key in keys}
    is_object = not isinstance(graph.stream_channels_asis, str)
    private = [key for key in graph.stream_channels_list if is_object and key not in outputs]
    stream = graph.astream(
        Command(resume=order["resume"]) if order["resume"] else order["input"],
        config,
        context=context,
        stream_mode=order["modes"],
        subgraphs=order["subgraphs"],
        durability="sync",
    )
    has_paused = False
    async with contextlib.aclosing(stream), telling_where_it_failed(job, graph):
        async for event in stream:
            space, (mode, data) = event[0] if order["subgraphs"] else (), event[-2:]
            if mode in ("values", "updates") and isinstance(data, dict) and "__interrupt__" in data:
                has_paused = True
            elif mode == "values" and not space:
                whole = data if is_object else {"__root__": data}
                send(job.number, "values", (whole, private))
            elif mode != "updates" or order["updates"]:
                data = without(private, data) if mode == "updates" and private else data
                send(job.number, "event", (mode, space, data))
    if not has_paused:
        return {"done": None}
    state = await graph.aget_state(config)
    asked = [{"id": each.id, "value": each.value} for each in state.interrupts]
    return (
        {"paused": {"next": state.next, "asked": asked}} if asked or state.next else {"done": None}
    )


def without(private: Sequence[str], updates: Mapping[str, Any]) -> Any:
    def public(update: Any) -> Any:
        if not isinstance(update, dict):
            return update
        return {key: value for key, value in update.items() if key not in private} or None

    return {node: public(update) for node, update in updates.items()}


async def carry_out(job: Job) -> None:
    CURRENT.set(job)
    end: Any = {"failed": "it was stopped"}
    try:
        async with contextlib.AsyncExitStack() as stack:
            job.task = None if job.is_stopped else asyncio.current_task()
            if job.task:
                graph = await graph_for(job.order, stack)
                aspect = job.order.get("describe")
                end = {"done": describe(graph, aspect)} if aspect else await execute(job, graph)
    except BaseException as error:
        end = {"failed": f"{type(error).__name__}: {error}"}
        if not job.is_stopped:
            traceback.print_exception(type(error), error, own_frames(error))
    job.task, job.has_ended = None, True
    try:
        send(job.number, "end", end)
    except Exception as error:
        send(job.number, "end", {"failed": f"its outcome isn't JSON: {error}"})
    while job.threads:
        await asyncio.wait([asyncio.wrap_future(thread) for thread in list(job.threads)])
    del JOBS[job.number]
    send(job.number, "gone", None)


def listen(loop: asyncio.AbstractEventLoop) -> None:
    """Replies are handled here, so that a graph which blocks the loop to wait for one gets it."""
    tasks: set[asyncio.Task[None]] = set()

    def begin(job: Job) -> None:
        tasks.add(task := loop.create_task(carry_out(job)))
        task.add_done_callback(tasks.discard)

    for line in INBOUND:
        kind, number, body = json.loads(line)
        if kind == "reply" and (waiter := WAITING.get(number)):
            waiter(body)
        elif kind == "start":
            JOBS[number] = Job(number, body)
            loop.call_soon_threadsafe(begin, JOBS[number])
        elif kind == "stop" and (job := JOBS.get(number)):
            job.is_stopped = True
            job.break_off()
            loop.call_soon_threadsafe(job.stop)
        elif kind == "ping":
            loop.call_soon_threadsafe(send, 0, "pong", None)
    os._exit(0)


LOOPBACK = Loopback()
vars(sys.modules[langgraph_sdk.get_client.__module__])["get_asgi_transport"] = lambda: (
    lambda *_, **__: LOOPBACK
)
GRAPHS = {name: load(name, *place) for name, place in PROJECT["graphs"].items()}
LOOP = asyncio.new_event_loop()
LOOP.set_default_executor(Threads(max_workers=1024))
gc.freeze()
threading.Thread(target=listen, args=(LOOP,), daemon=True).start()
send(0, "ready", None)
while True:
    # A node's `sys.exit()` is raised through the loop, and must end only its own run.
    with contextlib.suppress(SystemExit):
        LOOP.run_forever()
