"""Record tiny vision models as llama.cpp's converter writes them, with their image embeddings and logits.

Usage: record_projectors.py LLAMA_CPP OUTPUT [NAME ...]

See record_gguf_files.py, whose arguments, packages and method these are. Pixels come from the hash too.
"""

import ctypes
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
import tiny_tokenizers
import torch
import transformers
from llama_cpp import mtmd_cpp as mtmd
from record_architectures import CONFIGS, FULL, LOCAL, sample, weights
from record_gguf_files import decode, exact_settings, model_class, thousandths, write_files, write_settings
from tiny_checkpoints import DECODER, GEMMA_ENDS, LFM2, Checkpoint

# The prompt is the first of these, a picture, the second, another picture, and the third.
TEXTS = [list(range(10, 16)), [20, 21, 22], list(range(30, 50))]
IMAGE_TOKEN = 63
# Every fifth value of the first picture's embeddings is recorded.
STRIDE = 5
MEAN, DEVIATION = [0.48, 0.45, 0.41], [0.57, 0.46, 0.38]
VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIGLIP = VIT | {"image_size": 64, "patch_size": 8, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
GEMMA4_VIT = VIT | {"num_key_value_heads": 4, "head_dim": 16, "patch_size": 8, "position_embedding_size": 20}
# Gemma 4 does not scale its scores.
GEMMA4_SPREADS = {"[qk]_norm|output_scale": (0.6, 0.33)}
QWEN_VIT = {
    "depth": 3,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_heads": 4,
    "patch_size": 8,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}


def vision_model(architecture: str, kind: str, text: dict, vision: dict, more: dict, **rest) -> Checkpoint:
    config = {"model_type": kind, "text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN}
    return Checkpoint(f"{architecture}ForConditionalGeneration", config | more, **rest)


def gemma4(text: dict, vision: dict) -> Checkpoint:
    tokenizer = partial(tiny_tokenizers.gemma, markers=("<|image>", "<image|>"), has_model=False)
    text = DECODER | GEMMA_ENDS | text
    return vision_model(
        "Gemma4", "gemma4", text, GEMMA4_VIT | vision, {}, tokenizer=tokenizer, spreads=GEMMA4_SPREADS
    )


# Each with its picture's height and width, which are such that nothing resizes it.
MODELS = {
    "smolvlm": (
        vision_model(
            "Idefics3",
            "idefics3",
            DECODER | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
            SIGLIP,
            {"scale_factor": 2},
            pre_tokenizer="smollm",
        ),
        (64, 64),
    ),
    "lfm2-vl": (
        vision_model(
            "Lfm2Vl",
            "lfm2_vl",
            LFM2
            | {
                "model_type": "lfm2",
                "architectures": ["Lfm2ForCausalLM"],
                "block_ff_dim": 128,
                "block_multiple_of": 32,
            },
            VIT
            | {
                "model_type": "siglip2_vision_model",
                "patch_size": 16,
                "num_patches": 64,
                "num_hidden_layers": 3,
                "vision_use_head": False,
            },
            {"projector_hidden_size": 96},
            pre_tokenizer="lfm2",
        ),
        (96, 160),
    ),
    "gemma3": (
        vision_model(
            "Gemma3",
            "gemma3",
            DECODER
            | GEMMA_ENDS
            | CONFIGS["gemma3"]
            | {
                "num_hidden_layers": 6,
                "layer_types": [LOCAL] * 5 + [FULL],
                "sliding_window": 12,
                "final_logit_softcapping": None,
            },
            SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
            {"mm_tokens_per_image": 16, "image_token_index": IMAGE_TOKEN},
            tokenizer=partial(tiny_tokenizers.gemma, markers=("<start_of_image>", "<end_of_image>")),
        ),
        (64, 64),
    ),
    # As E2B is: it reads a picture causally.
    "gemma4": (gemma4(CONFIGS["gemma4"], {"use_clipped_linears": True}), (72, 120)),
    "gemma4-large": (
        gemma4(
            CONFIGS["gemma4-large"]
            | {
                "use_bidirectional_attention": "vision",
                "sliding_window": 12,
                "layer_types": [LOCAL, FULL, LOCAL, FULL],
                "num_hidden_layers": 4,
            },
            {"standardize": True, "head_dim": 24, "hidden_size": 96},
        ),
        (120, 72),
    ),
    "qwen3-vl": (
        vision_model(
            "Qwen3VL",
            "qwen3_vl",
            DECODER
            | {
                "num_hidden_layers": 3,
                "head_dim": 32,
                "rope_parameters": QWEN_ROPE | {"mrope_section": [6, 5, 5]},
            },
            QWEN_VIT | {"deepstack_visual_indexes": [0, 1]},
            {},
            pre_tokenizer="qwen2",
        ),
        (48, 80),
    ),
    "qwen35": (
        vision_model(
            "Qwen3_5",
            "qwen3_5",
            DECODER
            | CONFIGS["qwen35"]
            | {
                "head_dim": 64,
                "rope_parameters": QWEN_ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
            },
            QWEN_VIT | {"depth": 2},
            {},
            pre_tokenizer="qwen35",
        ),
        (80, 48),
    ),
}


def image_inputs(config: transformers.PreTrainedConfig, pictures: list[np.ndarray]) -> dict:
    """What the model's processor gives for pictures that it does not resize."""
    colours = torch.tensor(np.stack(pictures)) / 255
    normalised = (colours - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
    count, size = len(pictures), config.vision_config.patch_size
    rows, columns = (side // size for side in pictures[0].shape[:2])

    def patches(pixels: torch.Tensor) -> torch.Tensor:
        return pixels.reshape(count, rows, size, columns, size, 3).transpose(2, 3).flatten(3).flatten(1, 2)

    match config.model_type:
        case "idefics3":
            return {"pixel_values": normalised.permute(0, 3, 1, 2)[None]}
        case "gemma3":
            return {"pixel_values": normalised.permute(0, 3, 1, 2)}
        case "lfm2_vl":
            shapes, mask = torch.tensor([[rows, columns]] * count), torch.ones(count, rows * columns).long()
            return {
                "pixel_values": patches(normalised),
                "spatial_shapes": shapes,
                "pixel_attention_mask": mask,
            }
        case "gemma4":
            places = [[[x, y] for y in range(rows) for x in range(columns)]] * count
            return {"pixel_values": patches(colours), "image_position_ids": torch.tensor(places)}
    # Square by square, each patch as [channel, frame, y, x].
    squares = normalised.reshape(count, rows // 2, 2, size, columns // 2, 2, size, 3, 1)
    frames = squares.permute(0, 1, 4, 2, 5, 7, 8, 3, 6).repeat_interleave(2, dim=6)
    grids = torch.tensor([[1, rows, columns]] * count)
    return {"pixel_values": frames.reshape(count * rows * columns, -1), "image_grid_thw": grids}


def by_transformers(checkpoint: Checkpoint, folder: Path, pictures: list[np.ndarray]) -> list[np.ndarray]:
    """The first picture's embeddings, [tokens, 1 + deepstack layers, width], and the last text's rows."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = model_class(checkpoint).from_pretrained(folder, **options)
    assert not loading["unexpected_keys"] and not loading["missing_keys"], loading
    features = model.eval().model.get_image_features(**image_inputs(model.config, pictures[:1]))
    parts = [features.pooler_output, *(getattr(features, "deepstack_features", None) or [])]
    width = model.config.text_config.hidden_size
    embeddings = torch.stack([torch.cat(list(part)).reshape(-1, width) for part in parts], dim=1)
    image = [IMAGE_TOKEN] * len(embeddings)
    tokens = torch.tensor([TEXTS[0] + image + TEXTS[1] + image + TEXTS[2]])
    key = {"gemma3": "token_type_ids", "idefics3": None, "lfm2_vl": None}.get(
        model.config.model_type, "mm_token_type_ids"
    )
    kinds = {key: (tokens == IMAGE_TOKEN).long()} if key else {}
    logits = model(input_ids=tokens, **kinds, **image_inputs(model.config, pictures)).logits
    return [embeddings.numpy(), logits[0, -len(TEXTS[2]) :].log_softmax(-1).numpy()]


def image_chunk(context: mtmd.mtmd_context_p, picture: np.ndarray) -> mtmd.mtmd_input_chunk_p:
    height, width, _ = picture.shape
    bitmap = mtmd.mtmd_bitmap_init(width, height, picture.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
    marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
    text = mtmd.mtmd_input_text(marker, len(marker), False, True)
    assert (
        mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        == 0
    )
    found = (mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks)))
    return next(
        chunk for chunk in found if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
    )


def by_llama_cpp(
    name: str, files: list[Path], pictures: list[np.ndarray], shape: tuple[int, ...]
) -> list[np.ndarray]:
    model = llama_cpp.llama_model_load_from_file(bytes(files[0]), llama_cpp.llama_model_default_params())
    assert model
    context = llama_cpp.llama_init_from_model(model, exact_settings())
    settings = mtmd.mtmd_context_params_default()
    settings.n_threads, settings.warmup, settings.image_min_tokens = 1, False, 1
    settings.image_max_tokens = 256
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    vision = mtmd.mtmd_init_from_file(bytes(files[1]), model, settings)
    assert vision
    position, embeddings = llama_cpp.llama_pos(0), []
    for tokens, picture in zip(TEXTS, pictures, strict=False):
        decode(context, tokens, position.value)
        position.value += len(tokens)
        chunk = image_chunk(vision, picture)
        assert (
            mtmd.mtmd_input_chunk_get_n_tokens(chunk) == shape[0]
            and mtmd.mtmd_encode_chunk(vision, chunk) == 0
        )
        embeddings.append(np.array(mtmd.mtmd_get_output_embd(vision)[: np.prod(shape)]).reshape(shape))
        if name == "gemma4":
            # mtmd knows the models that read a picture causally by their width, which this one lacks.
            decode(context, embeddings[-1][:, 0], position.value)
            position.value += shape[0]
        else:
            after = ctypes.byref(position)
            assert (
                mtmd.mtmd_helper_eval_chunk_single(
                    vision, context, chunk, position.value, 0, 256, False, after
                )
                == 0
            )
    decode(context, TEXTS[2], position.value)
    rows = [
        llama_cpp.llama_get_logits_ith(context, at)[: tiny_tokenizers.VOCABULARY]
        for at in range(len(TEXTS[2]))
    ]
    return [embeddings[0], torch.tensor(rows).log_softmax(-1).numpy()]


def record(name: str, folder: Path, output: Path) -> dict:
    checkpoint, (height, width) = MODELS[name]
    mean, deviation = ([0.0] * 3, [1.0] * 3) if name.startswith("gemma4") else (MEAN, DEVIATION)
    processor = {
        "image_mean": mean,
        "image_std": deviation,
        "image_seq_length": 16,
        "size": {"longest_edge": 64},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    files = [folder / "model.gguf", folder / "mmproj.gguf"]
    (text, projector), _ = write_files(checkpoint, folder, write_settings(checkpoint, folder), files)
    for prefix, file in zip(["", "mmproj-"], files, strict=True):
        (output / f"{prefix}{name}.gguf").write_bytes(file.read_bytes())
    pictures = [weights(f"picture {n}", (height, width, 3), 128, 127).astype(np.uint8) for n in range(2)]
    expected = by_transformers(checkpoint, folder, pictures)
    other = by_llama_cpp(name, files, pictures, expected[0].shape)
    differences = " and ".join(f"{np.abs(a - b).max():.4f}" for a, b in zip(expected, other, strict=True))
    print(f"{name}: they differ by {differences}; embeddings reach {expected[0].max():.1f}", file=sys.stderr)
    results = {"model": text, "projector": projector, "height": height, "width": width}
    for source, (embeddings, rows) in {"transformers": expected, "llama.cpp": other}.items():
        results[source] = {"embeddings": thousandths(embeddings.ravel()[::STRIDE]), "rows": sample(rows)}
    return results


def main(output: Path, names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    llama_cpp._logger.set_verbose(False)
    path = Path(__file__).with_name("projectors.json")
    models = json.loads(path.read_text())["models"] if names and path.exists() else {}
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            models[name] = record(name, Path(folder), output)
    results = {
        "source": f"llama_cpp {llama_cpp.__version__}, transformers {transformers.__version__}",
        "texts": [" ".join(map(str, tokens)) for tokens in TEXTS],
        "stride": STRIDE,
        "models": {name: models[name] for name in MODELS if name in models},
    }
    path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[3:])
