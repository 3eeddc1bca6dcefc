"""Real servers for embeddings, rerank, images and speech, on loopback. `make test-real` installs them in .cache/."""

import json
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.environments import CACHE, TORCH, environment
from tests.support.servers import TIMED_VLLM, serving, timed_vllm_environment

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER_MODEL = "openai/whisper-tiny"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REALTIME_MODEL = "stand-in"
SENTENCES = (
    "Good morning, how are you today?",
    "Please open the window and close the door.",
    "It is a nice day, so we are going to the park with the children.",
    "Thank you for calling. We are open from Monday to Friday. Please leave your name and your number after the "
    "message, and we will call you back as soon as possible.",
)


def _encoder_server(folder: Path, file: str, name: str, *flags: object) -> AbstractContextManager[str]:
    # An encoder cannot split an input over batches, so a batch and a slot each hold the model's 512 positions.
    sizes = "--parallel", 4, "-c", 4 * 512, "--batch-size", 512, "--ubatch-size", 512
    usual = "-m", CACHE / file, "--alias", name, "--threads", 1, "--metrics"
    return serving([CACHE / "llama/bin/llama-server", *usual, *sizes, *flags], folder)


def embedding_server(folder: Path, *flags: object) -> AbstractContextManager[str]:
    return _encoder_server(folder, "embedding.gguf", EMBEDDING_MODEL, "--embedding", *flags)


def rerank_server(folder: Path, *flags: object) -> AbstractContextManager[str]:
    """llama.cpp gives the query and the document the same token type, so the scores are not the model card's."""
    return _encoder_server(folder, "rerank.gguf", RERANK_MODEL, "--reranking", *flags)


def transformers_environment() -> Path:
    """The bin folder of the environment that serves chat, with what media needs added: a second one takes minutes."""
    programs = environment("transformers", TORCH, "transformers[serving]")
    if not (done := programs.parent / "installed-media").exists():
        packages = "pillow", "python-multipart", "soundfile", "soxr"
        subprocess.run([programs / "python", "-m", "pip", "--quiet", "install", *packages], check=True)
        done.touch()
    return programs


def _transformers_serve(folder: Path, model: object) -> AbstractContextManager[str]:
    program = transformers_environment() / "transformers"
    flags = "--device", "cpu", "--dtype", "float32"  # most CPUs only emulate bfloat16
    return serving(["env", "OMP_NUM_THREADS=1", program, "serve", model, *flags], folder)


def whisper_server(folder: Path) -> AbstractContextManager[str]:
    return _transformers_serve(folder, WHISPER_MODEL)


def speech(folder: Path) -> dict[Path, str]:
    """WAV files, mono PCM16 at 22,050 Hz, and what each says."""
    folder.mkdir(parents=True, exist_ok=True)
    clips = {folder / f"sentence-{number}.wav": sentence for number, sentence in enumerate(SENTENCES)}
    for path, sentence in clips.items():
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    return clips


def vision_server(folder: Path) -> AbstractContextManager[str]:
    """SmolVLM itself, under the name `folder / "smolvlm"`. It sees an image as one tile: each costs a core seconds."""
    source = Path(snapshot_download(VISION_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    (model := folder / "smolvlm").mkdir()
    settings = "preprocessor_config.json"
    for file in source.iterdir():
        if file.name != settings:
            (model / file.name).symlink_to(file)
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    (model / settings).write_text(json.dumps(json.loads((source / settings).read_text()) | one_tile))
    return _transformers_serve(folder, model)


def timed_vision_server(folder: Path, *flags: object) -> AbstractContextManager[str]:
    """vLLM decodes, tiles, counts, caches and schedules images for SmolVLM. The timed device looks at none."""
    serve = "env", f"MODEL={VISION_MODEL}", TIMED_VLLM / "serve", timed_vllm_environment()
    return serving([*serve, "--max-model-len", 8192, *flags], folder)


def realtime_server(folder: Path, cost: float = 0.1) -> AbstractContextManager[str]:
    """vLLM's WebSocket route. A second of audio takes `cost` seconds of one worker: 1 / cost sessions fill it."""
    script = Path(__file__).with_name("realtime_stand_in.py")
    # -P, or the script's neighbours would hide modules of the same names.
    return serving([timed_vllm_environment() / "bin/python", "-P", script, REALTIME_MODEL, cost], folder)
