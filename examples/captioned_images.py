"""Reads a training folder: each image has its caption beside it, in a text file of the same name."""

from pathlib import Path

from PIL import Image, ImageOps

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def find(folder):
    """`(path, caption)` pairs. Every file is checked now, as loading a large model takes minutes."""
    folder = Path(folder)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Give a folder of images, each with a .txt caption beside it.")
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    if not paths:
        raise ValueError(f"{folder} holds no images. Put {', '.join(SUFFIXES)} files directly in it.")
    for path in paths:
        load(path)
    return [(path, caption_of(path)) for path in paths]


def load(path):
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def caption_of(image_path):
    path = image_path.with_suffix(".txt")
    if not path.is_file():
        raise ValueError(f"{image_path} has no caption. Write one in {path.name}, beside it.")
    try:
        return path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
