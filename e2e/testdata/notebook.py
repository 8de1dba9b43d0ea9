"""Opens a notebook on the Jupyter server at a Unix socket, and has its kernel use the GPU."""

import http.client
import json
import socket
import sys

from jupyter_client import BlockingKernelClient, find_connection_file

server = http.client.HTTPConnection("localhost")
server.sock = socket.socket(socket.AF_UNIX)
server.sock.connect("sock")
session = {"path": "demo.ipynb", "name": "demo.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
server.request("POST", "/api/sessions", json.dumps(session), {"Authorization": "token t"})
kernel = BlockingKernelClient(connection_file=find_connection_file(json.load(server.getresponse())["kernel"]["id"]))
kernel.load_connection_file()
kernel.start_channels(hb=False)  # On a busy machine, a kernel that is slow to start would be taken for dead.
kernel.wait_for_ready(100)
kernel.execute(sys.argv[1])
kernel.get_iopub_msg(timeout=100)
