"""A real process that speaks the worker's protocol over a made-up model, and misbehaves on request.

Its argument is a folder that all stubs of a test share:

    card, tenant, hidden       MiB: the GPU's size, what others hold, and what is reported free but never given
    context                    MiB that a process pays to touch the GPU; with none, the GPU needs no touch
    held.PID, touched.PID      bytes that a stub holds, and that it has touched the GPU
    N.MODEL.MOMENT.FAULT       a fault to commit once, at the next such moment; the lowest N first
    gate                       the fault `wait` lasts while this exists

A token is a byte. Each token of an answer is the one before plus the number in the model's file.
"""

import contextlib
import fcntl
import os
import select
import signal
import sys
import time
from pathlib import Path

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Device, usage_on
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.planner import make_plan
from fitserve.fit.planner.throughput import NOMINAL_GPU
from fitserve.fit.sharing import choose_victims
from fitserve.fit.sizes import MiB
from fitserve.protocol import messages as m
from fitserve.protocol.tokens import Text, Token
from fitserve.worker.intake.forker import start_forker
from fitserve.worker.os_setup import die_with_parent
from tests.fit.toy import DENSE

GPU = "CUDA0"
POISON = 255  # a prompt that starts with it crashes the worker
TOKENS = 200
STEP_SECONDS = 0.001


class FailedError(Exception):
    pass


class Bytes:
    """A tokenizer that crashes, swells or takes for ever when the text asks it to."""

    def tokenize(self, parts):
        text = "".join(part.text for part in parts)
        if "<crash>" in text:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "<swell>" in text:
            bytearray(2**30)
        while "<spin>" in text:
            pass
        return list(text.encode())

    def with_special(self, ids):
        return ids

    def piece(self, token):
        return bytes([token])


class Stub:
    def __init__(self, folder):
        self.folder, self.model, self.held = folder, "", 0
        self.driver = 0
        self.requests, self.orders, self.settled = {}, 0, 0

    def run(self):
        decode = m.decoder(m.ToWorker).decode
        while True:
            if self.settled != self.orders and not select.select([0], [], [], STEP_SECONDS)[0]:
                self.step()
                continue
            message = decode(read(int.from_bytes(read(m.LENGTH_BYTES), "little")))
            self.orders += isinstance(message, m.Generate | m.Cancel)
            if isinstance(message, m.Generate):
                self.requests[message.request] = message
            elif isinstance(message, m.Cancel):
                self.requests.pop(message.request, None)
            else:
                self.answer(message)

    def answer(self, call):
        try:
            reply = self.reply_to(call)
        except FailedError as error:
            reply = m.Failed(failure=error.args[0])
        except NoFitError as error:
            reply = m.Refused(reason=str(error))
        reply.id = call.id
        send(reply)
        guesses_follow = isinstance(call, m.Load) and call.settings.speculation and call.settings.devices
        if isinstance(call, m.Load | m.ProveDrafts) and not guesses_follow:
            self.misbehave("loaded")

    def reply_to(self, call):
        match call:
            case m.Open():
                self.model, self.stride = Path(call.files.model).name, int(Path(call.files.model).read_text())
                self.misbehave("open")
                info = m.ModelInfo(architecture="stub", shape=DENSE.shape, vocab_size=256)
                start_forker(call.intake, info, Bytes(), lambda grammar: Bytes().tokenize([Text(grammar, True)]))
                return m.Opened(info=info, can_estimate=True)
            case m.Survey() if self.knob("context") and not self.driver:
                return m.Surveyed(devices=())
            case m.Touch():
                self.misbehave("touch")
                if self.knob("context") > self.free - self.knob("hidden"):
                    sys.exit("CUDA error: out of memory")
                self.driver = self.knob("context")
                self.hold(self.held)
                (self.folder / f"touched.{os.getpid()}").touch()
                return self.reply_to(m.Survey())
            case m.Survey():
                free, real = max(0, self.free), max(0, self.free - self.knob("hidden"))
                allocatable = (free if real + self.held >= call.trial[GPU] else real) if GPU in call.trial else None
                device = Device(name=GPU, total=self.knob("card"), free=free, allocatable=allocatable, held=self.held)
                return m.Surveyed(devices=(device,))
            case m.Start():
                cards = (Device(name=GPU, total=self.knob("card"), free=0, untouched=True),) * bool(
                    self.knob("context")
                )
                return m.Started(engine="stub", engine_source="stub", backends=("CUDA",), cards=cards)
            case m.ProveDrafts():
                self.misbehave("guesses")
                return m.Measured(memory=self.memory)
            case m.MakePlan():
                self.misbehave("plan")
                return m.Planned(plan=plan(call, call.budget))
            case m.ChooseVictims():
                self.misbehave("victims")
                return m.Chosen(
                    victims=choose_victims(call.machine, call.candidates, call.requested, lambda b: plan(call, b))
                )
            case m.Probe():
                return m.Probed(given=call.sizes[GPU] <= self.free - self.knob("hidden"))
            case m.MeasureThroughput():
                self.misbehave("measure")
                return m.Timed(throughput=NOMINAL_GPU)
            case m.DryRun():
                return m.Measured(memory=DENSE.dry_run(call.settings))
            case m.Pause():
                self.misbehave("pause")
                self.requests.clear()
                return m.Done()
            case m.Embed():
                self.misbehave("embed")
                self.crash_on_poison(call.inputs)
                return m.Embedded(vectors=[bytes(4)] * len(call.inputs))
        assert isinstance(call, m.Load | m.Unload), f"the stub must learn {call}"
        self.requests.clear()
        self.hold(0)
        if isinstance(call, m.Unload):
            return m.Done()
        self.misbehave("load")
        assert bool(self.driver) == bool(self.knob("context") and call.settings.devices), "it holds the cards it uses"
        memory, self.slots = DENSE.dry_run(call.settings), call.settings.parallel
        if (size := usage_on(memory, GPU).total) > max(0, self.free - self.knob("hidden")):
            raise FailedError(Failure(Cause.KV_CACHE, GPU, size))
        self.hold(size)
        self.memory = memory
        return m.Measured(memory=memory)

    def step(self):
        running, progress = list(self.requests.values())[: self.slots] if self.requests else [], []
        try:
            if running:
                self.misbehave("step")
                self.crash_on_poison([order.prompt.ids for order in running])
                if self.held and self.knob("hidden") > self.free:
                    raise FailedError(Failure(Cause.RUNTIME_OOM, GPU))
        except FailedError as error:
            self.requests.clear()
            send(m.Failed(failure=error.args[0]))
            return
        for order in running:
            token = ((order.answer or order.prompt.ids)[-1] + self.stride) % TOKENS
            order.answer.append(token)
            finish = "length" if len(order.answer) >= order.max_tokens else None
            read_so_far = len(order.prompt.ids) + len(order.answer)
            progress.append(m.Progress(order.request, read_so_far, 0, [Token(token, bytes([token]))], finish))
            if finish:
                del self.requests[order.request]
        self.settled = None if self.requests else self.orders
        send(m.Step(progress, [each.request for each in progress if not each.finish], 0, self.settled))

    def crash_on_poison(self, prompts):
        if any(ids[0] == POISON for ids in prompts):
            os.kill(os.getpid(), signal.SIGSEGV)

    def misbehave(self, moment):
        for order in sorted(self.folder.glob(f"*.{self.model}.{moment}.*")):
            order.unlink(missing_ok=True)
            match fault := order.suffix[1:]:
                case "wait":
                    while (self.folder / "gate").exists():
                        time.sleep(0.005)
                    continue
                case "nap":  # as while another process compiles its shaders
                    time.sleep(1.2)
                case "kill" | "segv" | "ill" | "stop":
                    os.kill(os.getpid(), signal.Signals[f"SIG{fault.upper()}"])
                case "block":  # as in a driver that never returns
                    signal.pause()
                case "spin":
                    while True:
                        send(m.Step([], list(self.requests), 0))
                        sum(range(200_000))
                case "garble":
                    os.write(1, b"\1\0\0\0\xc1")
                case "orphan":  # a child keeps the pipes open after its parent's death
                    if os.fork():
                        os._exit(1)
                    while (self.folder / "gate").exists():
                        time.sleep(0.005)
                    os._exit(0)
                case _:
                    raise FailedError(Failure(Cause(fault), words=f"the stub failed with {fault}"))
            return

    def knob(self, name):
        with contextlib.suppress(FileNotFoundError):
            return int((self.folder / name).read_text()) * MiB
        return 0

    @property
    def free(self):
        accounts = (path for path in self.folder.glob("held.*") if Path("/proc", path.suffix[1:]).exists())
        return self.knob("card") - self.knob("tenant") - sum(int(path.read_text() or 0) for path in accounts)

    def hold(self, size):
        self.held = size
        (self.folder / f"held.{os.getpid()}").write_text(str(size + self.driver))


def plan(call, budget):
    return make_plan(call.requested, DENSE.shape, budget, call.ceilings, DENSE.dry_run)


def read(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(0)
    return data


def send(message):
    if isinstance(message, m.Failed):
        os.write(2, m.FAILURE_MARK + b"\n")
    sys.stdout.buffer.write(m.frame(message))
    sys.stdout.buffer.flush()


def main(folder, inherited):
    """`inherited` has the files that a started process would find, by their descriptors."""
    die_with_parent()
    moved = {wanted: fcntl.fcntl(end.fileno(), fcntl.F_DUPFD, max(inherited) + 1) for wanted, end in inherited.items()}
    for end in inherited.values():
        end.close()
    for wanted, descriptor in moved.items():
        os.dup2(descriptor, wanted)
        os.close(descriptor)
    os.chdir(folder)  # by which a test finds its stubs
    Stub(Path(folder)).run()
