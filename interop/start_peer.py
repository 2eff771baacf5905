"""Becomes a peer server on loopback: `start_peer.py aegra|langgraph PORT WORKERS`.

Run it in a scratch folder. Aegra also needs DATABASE_URL.
"""

import os
import shutil
import sys

name, port, workers = sys.argv[1:]
for file in ["graphs.py", "graphs.json"]:
    shutil.copy(os.path.join(os.path.dirname(__file__), file), ".")

command = {
    "aegra": f"uvicorn aegra_api.main:app --no-access-log --workers {workers}",
    "langgraph": "langgraph dev --config graphs.json --no-browser --no-reload --allow-blocking"
    f" --n-jobs-per-worker {workers}",
}[name].split()
settings = {
    "AEGRA_CONFIG": "graphs.json",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_DISABLE_FILE_PERSISTENCE": "true",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "LOG_LEVEL": "WARNING",
}
program = os.path.join(os.path.dirname(sys.executable), command[0])
os.execve(program, [*command, "--host", "127.0.0.1", "--port", port], os.environ | settings)
