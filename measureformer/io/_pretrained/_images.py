"""Pictures to the pixels that a vision model expects."""

import os
from typing import Any

import numpy as np

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, import_extra, read_json

_MODES = {1: "L", 3: "RGB"}


def prepare_image(name_or_folder: str | os.PathLike[str], image: Any) -> np.ndarray:
    """Resize and normalise a picture as the model's `preprocessor_config.json` says.

    Args:
        name_or_folder: As in `from_pretrained`. Without that file, ViT's defaults apply.
        image: A file's path, a Pillow image, or a uint8 array `[height, width, 3]`.

    Returns:
        float32 pixels, `[height, width, channels]`.
    """
    source = Source(name_or_folder)
    model = Config(read_json(source.require("config.json")))
    path = source.find("preprocessor_config.json")
    config = Config({} if path is None else read_json(path), "preprocessor_config.json")
    config.require("do_center_crop", False)
    channels = model.size("num_channels", 3)
    if channels not in _MODES:
        raise model.refusal("num_channels", "a picture has 1 or 3")
    resample = config.get("resample", 2)  # Pillow's number for bilinear.
    if type(resample) is not int or not 0 <= resample <= 5:
        raise config.refusal("resample", "it must be one of Pillow's filters, 0 to 5")

    height, width = model.pair("image_size", 224)
    picture = _open(image, _MODES[channels]).resize((width, height), resample)
    pixels = np.asarray(picture, np.float64).reshape(height, width, channels)
    with np.errstate(all="ignore"):
        if config.flag("do_rescale", True):
            pixels *= config.number("rescale_factor", 1 / 255)
        if config.flag("do_normalize", True):
            pixels -= _per_channel(config, "image_mean", channels)
            pixels /= _per_channel(config, "image_std", channels)
        pixels = pixels.astype(np.float32)
    if not np.isfinite(pixels).all():
        raise ValueError(
            f"{path} makes the pixels infinite. Check its rescale_factor, image_mean and image_std."
        )
    return pixels


def _open(image: Any, mode: str) -> Any:
    pillow = import_extra("PIL.Image", "Reading a picture")
    operations = import_extra("PIL.ImageOps", "Reading a picture")
    if isinstance(image, str | os.PathLike):
        try:
            with pillow.open(image) as file:
                image = operations.exif_transpose(file)
        except FileNotFoundError:
            raise
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(
                f"Cannot read {image} as a picture ({error}); give a PNG or JPEG file."
            ) from error
    elif not isinstance(image, pillow.Image):
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
            raise ValueError(
                "image must be a path, a Pillow image or a uint8 array [height, width, 3], "
                f"but got {array.dtype}{list(array.shape)}."
            )
        image = pillow.fromarray(array)
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white.
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert(mode)


def _per_channel(config: Config, name: str, channels: int) -> np.ndarray:
    try:
        values = np.broadcast_to(np.asarray(config.get(name, 0.5), np.float64), channels)
    except (TypeError, ValueError, OverflowError):
        values = np.full(channels, np.nan)
    if not np.isfinite(values).all():
        raise config.refusal(name, f"it must be a number, or {channels} of them")
    return values
