"""What the page's tests share. They run in Chromium, against scripted models wherever a state is rare."""

import re
from contextlib import contextmanager

from fitserve.fit.attempt import Attempt
from fitserve.fit.settings import Settings
from fitserve.protocol.status import RequestStatus
from tests.api.scripted import ScriptedModels, device_status, model_status, serving
from tests.rig import gpu_environment, model, set_hidden, set_tenant
from tests.rig.server import serve

MARKUP = "<img src=x onerror=alert(1)></h2><script>alert(2)</script>&amp;\"'"
KEY = "sk-test-4f9d2c"
GIB = 2**30
SETTINGS = Settings(context=4096)
ADMIN_KEY = "admin-7c1e55"
STATUS = re.compile(r"/status\?")
FASTER_POLLS = "const later = setTimeout; window.setTimeout = (run, ms) => later(run, ms / 5);"


@contextmanager
def after_a_fallback(folder, *flags):
    environment = gpu_environment("16303", folder / "gpu", hollow=True)
    set_hidden(folder / "gpu", 4096)
    set_tenant(folder / "gpu", 1024)
    flags = f"--id={MARKUP}", "--context=65536", "--threads=1", *flags
    with serve(model("llama3-8b"), *flags, folder=folder, env=environment) as server:
        yield server


@contextmanager
def showing(page, **options):
    """Models whose every change of `statuses` the open page must follow."""
    models = ScriptedModels()
    models.statuses = [model_status("talker")]
    page.add_init_script(FASTER_POLLS)
    with serving(models, **options) as url:
        page.goto(url)
        yield models


def let_it_poll(page):
    """Returns once a poll that began after this call has been drawn, which the start of the next one shows."""
    for _ in range(2):
        with page.expect_request(STATUS):
            pass


def ask(page, prompt):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.keyboard.press("Enter")


def press(page, name):
    """As a person can, whether or not the button is greyed."""
    page.get_by_role("button", name=name, exact=True).click(force=True)


def note_in(page, selector):
    return page.locator(selector).get_by_role("status")


def attempt(outcome="loaded", *memory, started=0, settings=SETTINGS, **more):
    return Attempt(started=started, outcome=outcome, settings=settings, predicted=memory, actual=memory, **more)


def device(name="GPU0", *, description="", total=16 * GIB, other_programs=0, budget=0, **more):
    return device_status(
        name=name, description=description, total=total, other_programs=other_programs, budget=budget, **more
    )


def request(state, **changes):
    fields = {"prompt_tokens": 41, "prompt_read": 0, "answer_tokens": 0, "tokens_per_second": 0, "seconds": 2}
    return RequestStatus(id="r1", state=state, **fields | changes)
