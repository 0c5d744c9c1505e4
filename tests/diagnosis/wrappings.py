"""What may happen to each line of a log on its way to us."""

import json

WRAPPINGS = {
    "bare": lambda line: line + "\n",
    "journal": lambda line: f"Jan 09 10:00:01 host server[42]: some_function: {line}\r\n",
    "json": lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
    "colour": lambda line: f"\x1b[1;33m{line}\x1b[0m\n",
    "compose": lambda line: f"server-1  | {line}\n",
    "joined": lambda line: line.replace(".00 M", ",00 M") + "  ",
}

# What keeps a container's or a service's log, and gives it back.
KEEPERS = {
    "docker's file": lambda line: (
        json.dumps({"log": line + "\n", "stream": "stderr"}, separators=(",", ":")).replace(">", "\\u003e") + "\n"
    ),
    "docker logs -t": lambda line: f"2026-01-09T10:00:01.123456789Z {line}\n",
    "podman logs -t": lambda line: f"2026-01-09T10:00:01.123456789+01:00 {line}\n",
    "journalctl": lambda line: f"Jan 09 10:00:01 box1 fitserve[42]: {line}\n",
    "journalctl -o json": lambda line: json.dumps({"PRIORITY": "6", "MESSAGE": line, "_COMM": "fitserve"}) + "\n",
    "syslog": lambda line: f"Jan  9 10:00:01 box1 fitserve: {line}\n",
    "kubectl --prefix": lambda line: f"[pod/llm-7d9c-12/fitserve] {line}\n",
    "the kubelet's file": lambda line: f"2026-01-09T10:00:01.123456789Z stderr F {line}\n",
    "a level on every line": lambda line: json.dumps({"level": "error", "msg": line}) + "\n",
}
