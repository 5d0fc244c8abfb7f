"""A logger of your own, for `model.set_logger`."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from canter.api.log_formats import (
    CSVOutputFormat,
    HumanOutputFormat,
    JSONOutputFormat,
    KVWriter,
    SeqWriter,
    TensorBoardOutputFormat,
    check_format,
    make_output_format,
)
from canter.api.logger import DEBUG, DISABLED, ERROR, INFO, WARN, Logger
from canter.common.monitor import import_extra
from canter.report.media import Figure, HParam, Image, Video
from canter.run.folder import check_path

__all__ = [
    "DEBUG",
    "DISABLED",
    "ERROR",
    "INFO",
    "WARN",
    "CSVOutputFormat",
    "Figure",
    "HParam",
    "HumanOutputFormat",
    "Image",
    "JSONOutputFormat",
    "KVWriter",
    "Logger",
    "SeqWriter",
    "TensorBoardOutputFormat",
    "Video",
    "configure",
    "make_output_format",
    "read_csv",
    "read_json",
]


def configure(folder: Any = None, format_strings: Sequence[str] | None = None) -> Logger:
    """The formats are "stdout", "log", "csv", "json" and "tensorboard"; by default the first three.

    With no folder it takes SB3_LOGDIR, or else a new temporary one.
    """
    if format_strings is None:
        format_strings = os.environ.get("SB3_LOG_FORMAT", "stdout,log,csv").split(",")
    given = [format_strings] if isinstance(format_strings, str) else format_strings
    names = [check_format(name) for name in dict.fromkeys(given) if name]
    folder = folder or os.environ.get("SB3_LOGDIR") or tempfile.mkdtemp(prefix="canter-")
    os.makedirs(folder := check_path("folder", folder), exist_ok=True)
    logger = Logger(folder, [make_output_format(name, folder) for name in names])
    if set(names) - {"stdout"}:
        logger.log(f"Logging to {folder}")
    return logger


def read_csv(filename: Any) -> Any:
    with open(filename, encoding="utf-8") as file:
        return import_extra("pandas").read_csv(file)


def read_json(filename: Any) -> Any:
    with open(filename, encoding="utf-8") as file:
        return import_extra("pandas").read_json(file, lines=True, convert_dates=False)
