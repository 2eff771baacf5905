"""Becomes a peer server on loopback: `start_peer.py aegra|langgraph PORT WORKERS [deep]`.

Run it in a scratch folder. Aegra also needs DATABASE_URL. `deep` adds the deep agents, whose
imports would count against a peer in the benchmarks.
"""

import os
import shutil
import sys

name, port, workers, *deep = sys.argv[1:]
config = "deep_graphs.json" if deep else "graphs.json"
for file in ["graphs.py", "deep_graphs.py", config]:
    shutil.copy(os.path.join(os.path.dirname(__file__), file), ".")

command = {
    "aegra": f"uvicorn aegra_api.main:app --no-access-log --workers {workers}",
    "langgraph": f"langgraph dev --config {config} --no-browser --no-reload --allow-blocking"
    f" --n-jobs-per-worker {workers}",
}[name].split()
settings = {
    "AEGRA_CONFIG": config,
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_DISABLE_FILE_PERSISTENCE": "true",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LOG_LEVEL": "WARNING",
}
program = os.path.join(os.path.dirname(sys.executable), command[0])
os.execve(program, [*command, "--host", "127.0.0.1", "--port", port], os.environ | settings)
