"""Record what transformers' feature extractor makes of a signal, and small audio files that FFmpeg encodes.

Usage: record_audio.py

It needs the package transformers, and the program ffmpeg.
"""

import base64
import json
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from transformers import WhisperFeatureExtractor

# For each: the mel bins, the samples, and the frames to keep.
SPECTROGRAMS = [(80, 20_000, [0, 1, 60, 124, 125, 126, 2999]), (128, 480_000, [0, 1500, 2998, 2999])]

# For each file: its sample rate and its codec.
FILES = {
    "u8.wav": (8000, "pcm_u8"),
    "tone.mp3": (44100, "libmp3lame"),
    "tone.flac": (8000, "flac"),
    "tone.ogg": (22050, "libvorbis"),
    "tone.m4a": (48000, "aac"),
    "tone.opus": (48000, "libopus"),
    "opus.webm": (48000, "libopus"),
    "opus.mp4": (48000, "libopus"),
}

# These last long enough to lose a word when they are cut short.
LONG_FILES = {"long.mp3": (8000, "libmp3lame"), "long.webm": (8000, "libopus")}


def signal(samples: int) -> np.ndarray:
    """A rising tone over a little noise. The tests make the same."""
    at = np.arange(samples)
    noise = (at * at * 7919 % 10007) / 10007 - 0.5
    return (0.5 * np.sin(0.05 * at + 3e-6 * at * at) + 0.02 * noise).astype(np.float32)


def spectrogram(bins: int, samples: int, frames: list[int]) -> dict[str, object]:
    features = WhisperFeatureExtractor(feature_size=bins)(
        signal(samples), sampling_rate=16000
    ).input_features[0]
    kept = {frame: " ".join(f"{value:.5f}" for value in features[:, frame]) for frame in frames}
    return {"bins": bins, "samples": samples, "frames": kept}


def encode(name: str, rate: int, codec: str, seconds: float, *flags: str) -> str:
    """A tone of 500 Hz, with an amplitude of 0.8 on the right, and silence on the left."""
    source = f"aevalsrc=0|0.8*sin(2*PI*500*t):s={rate}:d={seconds}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / name
        options = ["-c:a", codec, "-metadata_header_padding", "0", "-bitexact", *flags]
        subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, *options, path], check=True)
        return base64.b64encode(path.read_bytes()).decode()


def main() -> None:
    results = {
        "source": f"transformers {version('transformers')}, FFmpeg",
        "spectrograms": [spectrogram(*case) for case in SPECTROGRAMS],
        "files": {name: encode(name, *settings, 0.25) for name, settings in FILES.items()},
        "long_files": {
            name: encode(name, *settings, 2, "-b:a", "8k") for name, settings in LONG_FILES.items()
        },
    }
    Path(__file__).with_name("audio.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
