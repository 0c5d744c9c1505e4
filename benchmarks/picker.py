"""What it costs a server to be scraped 20 times a second, as the Gateway API's endpoint picker does."""

import socket
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from urllib.parse import urlsplit

import psutil

from benchmarks.servers import Running, heading, row, running
from benchmarks.speed import seconds
from benchmarks.workloads import INSTANT, overhead_one

PERIOD_SECONDS = 0.05
PATHS = (None, "/metrics/picker", "/metrics")
ROUNDS = 40
SCRAPES = 2000


@contextmanager
def scraper(server: Running, path: str):
    """Give a function that scrapes once. It uses a bare socket, since a client's own work is not the server's cost."""
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as link, link.makefile("rb") as answers:

        def scrape() -> None:
            link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert answers.readline().split()[1] == b"200"
            headers = dict(line.split(b": ", 1) for line in iter(answers.readline, b"\r\n"))
            answers.read(int(headers[b"content-length"]))

        yield scrape


@contextmanager
def scraped(server: Running, path: str) -> Iterator[None]:
    done = threading.Event()

    def keep_scraping() -> None:
        due = time.monotonic()
        while not done.wait(max(0, due - time.monotonic())):
            scrape()
            due += PERIOD_SECONDS

    with scraper(server, path) as scrape:
        thread = threading.Thread(target=keep_scraping)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def cpu_seconds_per_scrape(server: Running, path: str) -> float:
    front = psutil.Process(server.pid)
    with scraper(server, path) as scrape:
        before = sum(front.cpu_times()[:2])
        for _ in range(SCRAPES):
            scrape()
        return (sum(front.cpu_times()[:2]) - before) / SCRAPES


def picker() -> None:
    times = {path: [] for path in PATHS}
    with running("fitserve", INSTANT) as server:
        seconds(overhead_one, server, -1)
        for turn in range(ROUNDS):
            first = turn % len(PATHS)
            for path in PATHS[first:] + PATHS[:first]:
                with scraped(server, path) if path else nullcontext():
                    times[path].append(seconds(overhead_one, server, turn))

        heading("Scraped", "`overhead_one`", "Slower by (quartiles of the rounds)", "The front's CPU for a scrape")
        row("Nothing", f"{statistics.median(times[None]):.3f} s", "", "")
        for path in PATHS[1:]:
            costs = [with_it / without - 1 for with_it, without in zip(times[path], times[None], strict=True)]
            low, median, high = statistics.quantiles(costs)
            cost = f"{median:.1%} ({low:.1%} to {high:.1%})"
            cpu = f"{1000 * cpu_seconds_per_scrape(server, path):.2f} ms"
            row(f"`{path}`", f"{statistics.median(times[path]):.3f} s", cost, cpu)
