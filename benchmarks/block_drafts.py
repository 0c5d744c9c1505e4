"""Time each kind of EAGLE3 and block draft against llama-server with the same draft, on the timed GPU."""

from benchmarks.servers import Running, Setup, heading, row
from benchmarks.speed import medians
from tests import rig
from tests.rig.drafts import BLOCK, EAGLE3_TOKENS, KINDS

TIMED = Setup("counting", gpu_mib=4096, context=8192, parallel=4, gbps=2, computes=True)
PEERS_LENGTHS = (3, BLOCK)  # its default, and a whole block


def greedy_count(server: Running, rng):
    first = rng.randrange(1000, EAGLE3_TOKENS - 1000)
    return lambda: server.complete(list(range(first, first + 32)), 96, temperature=0)


def block_drafts() -> None:
    heading("Draft", "fitserve", *(f"llama-server, up to {length}" for length in PEERS_LENGTHS), "Against the better")
    for kind in KINDS:
        flags = f"-md {rig.model(f'{kind}-counting')} --spec-type draft-{kind}"
        peers = [f"llama-server {flags} --spec-draft-n-max {length}" for length in PEERS_LENGTHS]
        [(_, (ours, *others))] = medians([f"fitserve {flags}", *peers], TIMED, [greedy_count])
        row(kind, *(f"{median:.3f} s" for median in (ours, *others)), f"{min(others) / ours:.2f}x")
