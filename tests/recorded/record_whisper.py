"""Record what transformers computes for a tiny random Whisper, and for whisper-tiny on a spoken sentence.

It needs espeak-ng, and the packages torch and transformers. The random weights and spectrograms come from a hash,
which the tests repeat.
"""

import io
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from record_architectures import listing, weights

# The two stacks differ in every size that they can. The encoder's positions fill no whole page, and several batches.
TINY = {
    "vocab_size": 300,
    "d_model": 64,
    "num_mel_bins": 20,
    "max_source_positions": 270,
    "encoder_layers": 3,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "max_target_positions": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 96,
}
# From transformers' tensor names to OpenAI's, in order.
RENAMES = [
    ("layers.", "blocks."),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("encoder.layer_norm", "encoder.ln_post"),
    ("decoder.layer_norm", "decoder.ln"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
    ("embed_positions.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
]
TINY_STRIDE = 61

MODEL = "openai/whisper-tiny"
SENTENCE = "The train to the coast leaves at nine, and it is never late."
# <|startoftranscript|>, <|en|>, <|transcribe|> and <|notimestamps|>.
PROMPT = [50258, 50259, 50359, 50363]
# Every so many rows of the encoder's output are recorded, and every so many values of each.
ROW_STRIDE, COLUMN_STRIDE = 37, 3
# A value of the spectrogram is recorded as one character from "0" on: its steps above the lowest, of this size.
MEL_STEP = 1 / 20


def thousandths(values: torch.Tensor) -> str:
    return " ".join(str(round(1000 * value)) for value in values.flatten().tolist())


def distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """The centre and the spread of a random tensor. Attention is sharp, so that each position counts."""
    if len(shape) == 1:
        return (1.0, 0.5) if ".ln" in name.replace("_ln", ".ln") and name.endswith("weight") else (0.0, 0.3)
    if "embedding" in name:
        return 0.0, 0.5 if "positional" in name else 0.25
    gain = 3.0 if "query" in name or "key" in name else 1.7
    return 0.0, round(gain / float(np.prod(shape[1:])) ** 0.5, 3)


def random_model() -> dict:
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**TINY, **ids)).eval()
    tensors = {}
    for name, tensor in model.model.state_dict().items():
        for old, new in RENAMES:
            name = name.replace(old, new)
        shape = tuple(tensor.shape)
        centre, spread = distribution(name, shape)
        tensor.copy_(torch.from_numpy(weights(name, shape, centre, spread)))
        # whisper.cpp's files have a convolution's bias as a column.
        tensors[name] = (shape + (1,) * (name == "encoder.conv1.bias"), centre, spread)
    windows = []
    for index in range(2):
        mel = weights(f"window {index}", (2 * TINY["max_source_positions"], TINY["num_mel_bins"]), 0.0, 2.0)
        tokens = [
            (index + 7 * position) % TINY["vocab_size"] for position in range(TINY["max_target_positions"])
        ]
        output = model(torch.from_numpy(mel).T[None], decoder_input_ids=torch.tensor([tokens]))
        rows = output.logits[0].log_softmax(-1)
        sampled = [
            row[(7 * at + 23 * column) % len(row)] for at, row in enumerate(rows) for column in range(3)
        ]
        encoded = output.encoder_last_hidden_state.flatten()[::TINY_STRIDE]
        windows.append({"encoded": thousandths(encoded), "rows": thousandths(torch.stack(sampled))})
    return {"config": TINY, "tensors": listing(tensors), "stride": TINY_STRIDE, "windows": windows}


def speech() -> np.ndarray:
    """The sentence, at 16 kHz."""
    spoken = subprocess.run(
        ["espeak-ng", "-v", "en-us", "--stdout", SENTENCE], capture_output=True, check=True
    )
    with wave.open(io.BytesIO(spoken.stdout)) as file:
        rate = file.getframerate()
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    count = len(samples) * 16_000 // rate
    return np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)


def real_model() -> dict:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(MODEL)
    mel = extractor(speech(), sampling_rate=16_000, return_tensors="pt").input_features[0].T
    lowest = round(float(mel.min()), 3)
    steps = ((mel - lowest) / MEL_STEP).round().int()
    encoded = model.model.encoder((lowest + MEL_STEP * steps).T[None])
    tokens, margins = list(PROMPT), []
    while tokens[-1] != model.config.eos_token_id:
        best = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens])).logits[0, -1].topk(2)
        tokens.append(int(best.indices[0]))
        margins.append(best.values[0] - best.values[1])
    print(transformers.AutoTokenizer.from_pretrained(MODEL).decode(tokens))
    # The silence after the sentence has only the lowest value.
    letters = "".join(chr(ord("0") + step) for step in steps.flatten().tolist()).rstrip("0")
    return {
        "model": MODEL,
        "mel": {"lowest": lowest, "step": MEL_STEP, "steps": letters},
        "strides": [ROW_STRIDE, COLUMN_STRIDE],
        "encoded": [thousandths(row) for row in encoded.last_hidden_state[0, ::ROW_STRIDE, ::COLUMN_STRIDE]],
        "promptLength": len(PROMPT),
        "tokens": " ".join(map(str, tokens)),
        "margins": thousandths(torch.stack(margins)),
    }


def main() -> None:
    with torch.no_grad():
        results = {
            "source": f"transformers {transformers.__version__}",
            "random": random_model(),
            "real": real_model(),
        }
    Path(__file__).with_name("whisper.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
