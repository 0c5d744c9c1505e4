"""Write the log with one event a line, as text or as JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from fitserve.config.options import Config

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # A file's or a model's name must not be able to forge a line or steer the terminal.
        message = _CONTROL.sub(lambda match: repr(match[0])[1:-1], record.getMessage())
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{message}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": "engine" if record.name == "fitserve.engine" else "message",
            "message": record.getMessage(),
        }
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(event | getattr(record, "fields", {}), default=str)


def set_up_logging(config: Config) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if config.log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger = logging.getLogger("fitserve")
    logger.setLevel(logging.DEBUG if config.verbose else logging.INFO)
    for warning in config.warnings:
        logger.warning("%s", warning)
