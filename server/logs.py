"""The log, on stderr: lines of text, or a JSON object on each line."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from llamita.server.settings import Settings

TEXT = "%(asctime)s %(levelname)s %(message)s"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(settings: Settings) -> None:
    as_json, level = settings.log_format == "json", getattr(logging, settings.log_level.upper())
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter() if as_json else logging.Formatter(TEXT, "%Y-%m-%d %H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.getLogger("llamita").setLevel(level)
    if as_json:
        logging.captureWarnings(True)


def log_request(log: logging.Logger, id: str, outcome: str, fields: Mapping[str, object]) -> None:
    known = {name: value for name, value in fields.items() if value is not None}
    pairs = " ".join(f"{name}={value}" for name, value in known.items())
    log.info(
        "%s %s %s", id, outcome, pairs, extra={"fields": {"id": id, "outcome": outcome} | known}
    )
