"""Answer the front's calls about devices."""

from fitserve.engine import trials
from fitserve.engine.backends import start_backends
from fitserve.engine.devices import Devices
from fitserve.fit.memory import Memory
from fitserve.protocol import messages as m
from fitserve.protocol.errors import BadInputError


class DeviceCalls:
    def __init__(self) -> None:
        self._started = start_backends()
        self.devices = Devices()
        self._filling = trials.Buffers()

    def answer(self, call: m.AboutDevices, held: Memory) -> m.Reply:
        devices = self.devices
        match call:
            case m.Start():
                return self._started
            case m.Touch():
                return m.Surveyed(devices=(devices.touch(call.name, call.engine_name),))
            case m.Survey():
                return m.Surveyed(devices=devices.survey(call.nodes, held, call.trial))
            case m.Probe():
                return m.Probed(given=trials.gives((devices.handle(name), size) for name, size in call.sizes.items()))
            case m.Fill():
                self._filling.free()
                for name, size in call.sizes.items():
                    self._filling.take_up_to(devices.handle(name), size)
                return m.Done()
            case m.OfferDevices():
                devices.offer(call.endpoint, call.devices, call.threads)
                raise BadInputError(f"the engine could not serve its devices on {call.endpoint}")
