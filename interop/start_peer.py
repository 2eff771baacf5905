"""Becomes a peer server on loopback: `start_peer.py aegra|langgraph PORT WORKERS [deep|project]`.

Run it in a scratch folder. Aegra also needs DATABASE_URL. `deep` adds the deep agents, whose
imports would count against a peer in the benchmarks. `project` serves the folder's own.
"""

import os
import shutil
import sys

name, port, workers, *kind = sys.argv[1:]
config = {"": "graphs.json", "deep": "deep_graphs.json", "project": "langgraph.json"}["".join(kind)]
for file in ["graphs.py", "deep_graphs.py", "graphs.json", "deep_graphs.json"]:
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
