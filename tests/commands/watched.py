"""Runs the command lines of a JSON list, and writes to seen.json how they ended and which hosts Python contacted."""

import json
import socket
import sys
from pathlib import Path

import psutil

if __name__ == "__main__":
    contacted = set()

    def watch(event, details):
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            contacted.add(details[0])
        elif event == "socket.connect" and isinstance(details[1], tuple):
            contacted.add(details[1][0])

    sys.addaudithook(watch)
    socket.getaddrinfo("127.0.0.1", None)  # shows that the watch works
    from pretrain.main import main

    statuses = [main(line) for line in json.loads(sys.argv[1])]
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    Path("seen.json").write_text(
        json.dumps({"interfaces": interfaces, "statuses": statuses, "contacted": sorted(contacted)})
    )
