"""Run a command line, in this process or in one of its own."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from fitserve.cli.main import cli, main
from fitserve.worker.os_setup import STOP_SIGNALS


def fitserve(*words, env=None, typed="", status=0):
    """Run a command in this process, without our own FITSERVE_ variables. Its workers get `env` too."""
    with patch.dict(os.environ, _environment(env), clear=True), _hub_cache_from_environment():
        return run_main(*words, typed=typed, status=status)


def run_main(*words, typed="", status=0):
    arguments = [str(word) for word in words]
    with CliRunner().isolation(input=typed) as (stdout, stderr, _), _logging_and_signals_restored():
        with pytest.raises(SystemExit) as ending:
            main(arguments)
        sys.stdout.flush()
        sys.stderr.flush()
        outputs = stdout.getvalue().decode(), stderr.getvalue().decode()
    return _checked(subprocess.CompletedProcess(arguments, ending.value.code, *outputs), status)


def fitserve_process(*words, env=None, typed="", status=0):
    """Run a command in a process of its own, for what is about the process: its children, signals or imports."""
    command = [sys.executable, "-m", "fitserve", *map(str, words)]
    result = subprocess.run(command, env=_environment(env), input=typed, capture_output=True, text=True, timeout=120)
    return _checked(result, status)


def parse(*words):
    """Return the parameters that a command would get, without running it."""
    group = cli.context_class(cli, info_name="fitserve", **cli.context_settings)
    name, command, arguments = cli.resolve_command(group, list(words))
    return command.make_context(name, arguments, parent=group).params


def _environment(env):
    return {name: value for name, value in os.environ.items() if not name.startswith("FITSERVE_")} | (env or {})


def _checked(result, status):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def _hub_cache_from_environment():
    """The hub's client reads HF_HOME once, as it is imported, and `rm` must never see the developer's own cache."""
    home = os.environ.get("HF_HOME", constants.HF_HOME)
    cache = constants.HF_HUB_CACHE if home == constants.HF_HOME else f"{home}/hub"
    with (
        patch.multiple(constants, HF_HOME=home, HF_HUB_CACHE=cache),
        patch("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", cache),
    ):
        yield


@contextmanager
def _logging_and_signals_restored():
    root, ours = logging.getLogger(), logging.getLogger("fitserve")
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    levels = root.level, ours.level
    try:
        with patch.object(root, "handlers", []):
            yield
    finally:
        logging.captureWarnings(False)
        root.setLevel(levels[0])
        ours.setLevel(levels[1])
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
