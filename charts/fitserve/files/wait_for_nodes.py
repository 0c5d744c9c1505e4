"""Hold the server back until its nodes listen, so that its first plan counts on them. Takes HOST:PORT,... SECONDS."""

import socket
import sys
import time


def listens(endpoint: str) -> bool:
    host, _, port = endpoint.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=3).close()
    except OSError:
        return False
    return True


missing, deadline = sys.argv[1].split(","), time.monotonic() + float(sys.argv[2])
while (missing := [each for each in missing if not listens(each)]) and time.monotonic() < deadline:
    time.sleep(1)
print(f"going on without {', '.join(missing)}" if missing else "every node listens")
