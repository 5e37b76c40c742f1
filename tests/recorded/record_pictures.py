"""Record what transformers' processors make of pictures, and what Pillow decodes from small image files.

Usage: record_pictures.py

It needs the packages transformers, torchvision and pillow, and downloads SmolVLM's processor.
"""

import base64
import hashlib
import io
import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import ExifTags, Image, ImageOps

BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}

# For each family: a width, a height, Minnow's max_tokens, and the processor's options that come to the same.
CASES = {
    "idefics3": [
        (640, 480, 1088, {}),
        (512, 512, 64, {"size": {"longest_edge": 512}}),
        (1001, 333, 64, {"size": {"longest_edge": 512}}),
        (700, 1201, 448, {"size": {"longest_edge": 1536}}),
        (3000, 7, 1088, {}),
        (1, 1, 320, {"size": {"longest_edge": 1024}}),
    ],
    "lfm2": [
        (400, 300, 2816, {}),
        (640, 656, 2816, {}),
        (1500, 900, 2816, {}),
        (1100, 1100, 2816, {}),
        (900, 1700, 1024, {"max_tiles": 3}),
        (1500, 900, 100, {"do_image_splitting": False, "max_image_tokens": 100}),
        (20, 9, 256, {}),
    ],
    "gemma3": [(300, 200, 256, {}), (2000, 1100, 64, {})],
    "gemma4": [(640, 480, 280, {}), (900, 1700, 70, {"max_soft_tokens": 70}), (4000, 9, 280, {})],
    "qwen3vl": [
        (656, 464, 16384, {}),
        (1500, 900, 256, {"size": {"shortest_edge": 65536, "longest_edge": 256 * 32 * 32}}),
        (9, 100, 16384, {}),
    ],
}


def pattern(width: int, height: int) -> Image.Image:
    """Make the picture that the tests make too: its fine detail and hard edges show any other filter."""
    y, x, channel = np.indices((height, width, 3))
    return Image.fromarray(((x * (3 + channel)) ^ (y * (5 - channel))).astype(np.uint8))


def tokenizer(**special: str) -> transformers.PreTrainedTokenizerFast:
    model = tokenizers.models.WordLevel({"?": 0}, "?")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), extra_special_tokens=special
    )


def processors() -> dict:
    """Only SmolVLM's is downloaded. The others have their published settings."""
    qwen_size = {"shortest_edge": 65536, "longest_edge": 16777216}
    return {
        "idefics3": transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct"),
        "lfm2": transformers.Lfm2VlProcessor(transformers.Lfm2VlImageProcessor(), tokenizer()),
        "gemma3": transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896}),
            tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>"),
        ),
        "gemma4": transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(),
            video_processor=transformers.Gemma4VideoProcessor(),
            tokenizer=tokenizer(boi_token="<|image>", eoi_token="<image|>", image_token="<|image|>"),
        ),
        "qwen3vl": transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=16, size=qwen_size),
            tokenizer(),
            transformers.Qwen3VLVideoProcessor(),
        ),
    }


def tiles(family: str, inputs: dict) -> Iterator[torch.Tensor]:
    """Put each tile's patches back together, as [height, width, 3]."""

    def joined(patches: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        grid = patches[: rows * columns].reshape(rows, columns, 16, 16, 3)
        return grid.transpose(1, 2).reshape(16 * rows, 16 * columns, 3)

    values = inputs["pixel_values"]
    if family == "lfm2":
        for patches, shape in zip(values, inputs["spatial_shapes"].tolist(), strict=True):
            yield joined(patches, *shape)
    elif family == "gemma4":
        columns, rows = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        yield joined(values[0], rows, columns)
    elif family == "qwen3vl":
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        first_frame = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16).select(5, 0)
        yield first_frame.permute(0, 2, 5, 1, 3, 6, 4).reshape(16 * rows, 16 * columns, 3)
    else:
        yield from values.reshape(-1, *values.shape[-3:]).permute(0, 2, 3, 1)


def expansion(family: str, processor: transformers.ProcessorMixin, image: Image.Image, options: dict) -> str:
    """Give the text that replaces the placeholder, with each tile's size, tokens and hash in their place."""
    layout = {"return_row_col_info": True} if family in ("idefics3", "lfm2") else {}
    inputs = processor.image_processor([[image]], **BYTES, **layout, **options)
    text = processor.replace_image_token(inputs, 0, use_image_special_tokens=True)
    token = "<soft>" if family == "gemma3" else processor.image_token
    remaining = tiles(family, inputs)

    def describe(run: re.Match) -> str:
        tile = next(remaining).to(torch.uint8).contiguous().numpy()
        digest = hashlib.sha256(tile.tobytes()).hexdigest()[:8]
        return f"[{tile.shape[1]}x{tile.shape[0]} {len(run[0]) // len(token)} {digest}]"

    return re.sub(f"(?:{re.escape(token)})+", describe, text)


def files() -> Iterator[dict]:
    """Write files that show 4 by 2 cells of 8 pixels, and give the colour of each cell on white."""
    cells = np.random.default_rng(1).integers(0, 256, (2, 4, 4), dtype=np.uint8)
    cells[0, :2, 3] = [0, 255]
    rgba = Image.fromarray(cells.repeat(8, 0).repeat(8, 1))
    rgb = rgba.convert("RGB")
    jpeg = {"format": "JPEG", "quality": 98, "subsampling": 0}

    def turned(orientation: int) -> Image.Exif:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        return exif

    sideways = rgb.transpose(Image.Transpose.ROTATE_90)
    variants = {
        "transparent PNG": (rgba, {"format": "PNG"}),
        "grey PNG": (rgba.convert("LA"), {"format": "PNG"}),
        "16-bit PNG": (Image.fromarray(np.array(rgb.convert("L"), np.uint16) * 257), {"format": "PNG"}),
        "turned JPEG": (sideways, {**jpeg, "exif": turned(6)}),
        "mirrored JPEG": (sideways, {**jpeg, "exif": turned(7)}),
        "grey JPEG": (rgb.convert("L"), jpeg),
        "transparent WebP": (rgba, {"format": "WEBP", "lossless": True}),
        "animated GIF": (rgb, {"format": "GIF", "save_all": True, "append_images": [rgb.rotate(180)]}),
    }
    for name, (image, options) in variants.items():
        file = io.BytesIO()
        image.save(file, **options)
        shown = ImageOps.exif_transpose(Image.open(file))
        if shown.mode == "I;16":
            # Pillow would clip it.
            shown = Image.fromarray((np.array(shown) >> 8).astype(np.uint8))
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
        colours = np.array(shown)[4::8, 4::8, :3].tobytes().hex()
        yield {"name": name, "base64": base64.b64encode(file.getvalue()).decode(), "colours": colours}


def main() -> None:
    expansions = [
        {
            "family": family,
            "width": width,
            "height": height,
            "maxTokens": max_tokens,
            "text": expansion(family, processor, pattern(width, height), options),
        }
        for family, processor in processors().items()
        for width, height, max_tokens, options in CASES[family]
    ]
    source = ", ".join(f"{name} {version(name)}" for name in ["transformers", "torchvision", "pillow"])
    results = {"source": source, "expansions": expansions, "files": list(files())}
    Path(__file__).with_name("pictures.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
