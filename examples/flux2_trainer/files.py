"""Files that are whole or absent, whenever the process is stopped."""

import os

import torch


def write(path, content):
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path):
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the kind depends on where the file is damaged
        raise SystemExit(f"error: {path} cannot be read ({type(error).__name__}). Delete it, and run again.") from None
