"""Pictures to the pixels that a vision model expects."""

import os
from typing import Any

import numpy as np

from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, import_extra, read_json

_MODES = {1: "L", 3: "RGB"}
_MAX_PIXELS = 100_000_000
# Each image processor's defaults, where they are not ViT's. Pillow's filter 3 is bicubic.
_DEIT = {"resample": 3, "size": 256, "do_center_crop": True, "crop_size": 224}
_BIT = {
    "resample": 3,
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "do_convert_rgb": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PROCESSORS = {
    family + kind: defaults
    for family, defaults in {"ViT": {}, "DeiT": _DEIT, "Bit": _BIT}.items()
    for kind in ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
}


def prepare_image(
    name_or_folder: str | os.PathLike[str], image: Any, revision: str | None = None
) -> np.ndarray:
    """Resize, crop and normalise a picture as the model's image processor does.

    Args:
        name_or_folder: As in `from_pretrained`. With no image processor, defaults apply.
        image: A file's path, a Pillow image, or a uint8 array `[height, width, 3]`.
        revision: As in `from_pretrained`.

    Returns:
        float32 pixels, `[height, width, channels]`, without any edge that no patch covers.
    """
    source = Source(name_or_folder, revision)
    model, config = _settings(source)
    channels = model.size("num_channels", 3)
    if channels not in _MODES:
        raise model.refusal("num_channels", "a picture has 1 or 3")
    size, patch = _size(model, config), model.pair("patch_size", 14 if _is_dino(model) else 16)
    picture = _open(image, _MODES[channels], on_white=config.flag("do_convert_rgb", False))
    pixels = np.asarray(_fitted(picture, config, size), np.float64).reshape(*size, channels)
    pixels = _normalised(pixels, config)
    if not np.isfinite(pixels).all():
        raise ValueError(
            f"The image processor of {source.name} makes the pixels infinite. "
            "Check its rescale_factor, image_mean and image_std."
        )
    return pixels[: size[0] - size[0] % patch[0], : size[1] - size[1] % patch[1]]


def grey_level(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> np.ndarray:
    """Return what one level of 255 adds to each channel of a prepared pixel."""
    model, config = _settings(Source(name_or_folder, revision))
    black, white = _normalised(
        np.outer([0.0, 255.0], np.ones(model.size("num_channels", 3))), config
    )
    return (white - black) / 255


def _normalised(pixels: np.ndarray, config: Config) -> np.ndarray:
    with np.errstate(all="ignore"):
        if _switch(config, "do_rescale"):
            pixels = pixels * config.number("rescale_factor", 1 / 255)
        if _switch(config, "do_normalize"):
            pixels = pixels - _per_channel(config, "image_mean", pixels.shape[-1])
            pixels = pixels / _per_channel(config, "image_std", pixels.shape[-1])
        return pixels.astype(np.float32)


def prepared_size(source: Source) -> tuple[int, int]:
    """Return the height and width that every picture is brought to."""
    return _size(*_settings(source))


def _settings(source: Source) -> tuple[Config, Config]:
    model = Config(read_json(source.require("config.json")))
    return model, _processor(source, model)


def _is_dino(model: Config) -> bool:
    return model.get("model_type") == "dinov2"


def _size(model: Config, processor: Config) -> tuple[int, int]:
    """ViT takes the size that it was trained on, and DINOv2 whatever its processor makes."""
    if not _is_dino(model):
        return model.pair("image_size", 224)
    name = "crop_size" if processor.flag("do_center_crop", False) else "size"
    size = processor.pair(name, 224)
    if size[0] * size[1] > _MAX_PIXELS:
        raise processor.refusal(name, f"a picture may have at most {_MAX_PIXELS:,} pixels")
    return size


def _processor(source: Source, model: Config) -> Config:
    """Return the image processor's options, over the defaults of its class."""
    path, label = source.find("preprocessor_config.json"), "processor_config.json"
    values = (source.overrides(label) or {}).get("image_processor")
    if not isinstance(values, dict):
        values, label = read_json(path) if path else {}, "preprocessor_config.json"
    config = Config(values, label)
    config.require("auto_map", None)
    config.require("pad_size", None)
    for name in ("image_processor_type", "feature_extractor_type"):
        if config.get(name):
            return Config(config.choice(name, _PROCESSORS) | values, label)
    usual = "BitImageProcessor" if _is_dino(model) else "ViTImageProcessor"
    defaults = model.choice("image_processor_type", _PROCESSORS, usual)
    return Config(defaults | values, label)


def _fitted(picture: Any, config: Config, size: tuple[int, int]) -> Any:
    """Resize and crop a picture, which must then have the model's height and width."""
    step = "do_resize"
    if _switch(config, step):
        step = "size"
        resample = config.get("resample", 2)  # Pillow's number for bilinear.
        if type(resample) is not int or not 0 <= resample <= 5:
            raise config.refusal("resample", "it must be one of Pillow's filters, 0 to 5")
        picture = picture.resize(_resized(picture, config, size)[::-1], resample)
    if config.flag("do_center_crop", False):
        step = "crop_size"
        if config.pair(step, list(size)) == size:
            top, left = (picture.height - size[0]) // 2, (picture.width - size[1]) // 2
            return picture.crop((left, top, left + size[1], top + size[0]))
    elif (picture.height, picture.width) == size:
        return picture
    raise config.refusal(
        step,
        f"the model takes a height of {size[0]} and a width of {size[1]}, and would not get them",
    )


def _resized(picture: Any, config: Config, size: tuple[int, int]) -> tuple[int, int]:
    """Return the height and width that the option `size` gives to this picture."""
    stated = config.get("size")
    edge = None
    if isinstance(stated, dict) and list(stated) == ["shortest_edge"]:
        edge = config.section("size").size("shortest_edge")
    elif type(stated) is int and not config.flag("default_to_square", True):
        edge = config.size("size")
    if edge is None:
        height, width = config.pair("size", list(size))
    else:
        height, width = (edge * side // min(picture.size) for side in picture.size[::-1])
    if height * width > _MAX_PIXELS:
        raise config.refusal("size", f"a picture may have at most {_MAX_PIXELS:,} pixels")
    return height, width


def _switch(config: Config, name: str) -> bool:
    """Return a switch that is on by default, and that transformers takes as off if it is null."""
    return config.flag(name, name not in config)


def _open(image: Any, mode: str, *, on_white: bool) -> Any:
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
    if on_white and ("A" in image.getbands() or "transparency" in image.info):
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _per_channel(config: Config, name: str, channels: int) -> np.ndarray:
    try:
        values = np.broadcast_to(np.asarray(config.get(name, 0.5), np.float64), channels)
    except (TypeError, ValueError, OverflowError):
        values = np.full(channels, np.nan)
    if not np.isfinite(values).all():
        raise config.refusal(name, f"it must be a number, or {channels} of them")
    return values
