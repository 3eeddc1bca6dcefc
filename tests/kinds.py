"""Scripted servers for embeddings, rerank, images, transcriptions and live audio. A token is a word."""

import base64
import email
import io
import json
import threading
import time
import wave
from contextlib import contextmanager

import numpy as np
from PIL import Image
from websockets.sync.server import serve

from tests.scripted import DONE, TEMPLATE_TOKENS, answer, count_words, delta, usage

SPECIAL_TOKENS, PATCH_PX = 2, 16
TRANSCRIPT = "the lighthouse keeper hums"


def embed(call):
    texts = call.json["input"]
    vectors = [{"index": i, "embedding": "AAAAAAAAgD8="} for i in range(len(texts))]
    call.respond(
        200, {"data": vectors, "usage": {"prompt_tokens": sum(count_words(t) + SPECIAL_TOKENS for t in texts)}}
    )


def rerank(call):
    query, texts = count_words(call.json["query"]), call.json["documents"]
    scores = [{"index": i, "relevance_score": 0.5} for i in range(call.json.get("top_n", len(texts)))]
    tokens = sum(query + count_words(text) + SPECIAL_TOKENS for text in texts)
    call.respond(200, {"results": scores, "usage": {"total_tokens": tokens}})


def form(call):
    head = f"Content-Type: {call.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + call.body).get_payload()
    return {part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in parts}


def clip_s(call):
    with wave.open(io.BytesIO(form(call)["file"])) as file:
        return len(file.readframes(10**9)) / 2 / file.getframerate()


def transcribe(call):
    call.respond(200, {"text": TRANSCRIPT})


def pictures(call):
    parts = call.prompt if isinstance(call.prompt, list) else []
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2], validate=True))) for url in urls]


def chat(call):
    if not (images := pictures(call)):
        return answer(call)
    tokens = sum(count_words(part.get("text", "")) for part in call.prompt) + TEMPLATE_TOKENS
    tokens += sum(image.width * image.height // PATCH_PX**2 for image in images)
    words = [delta(content=f"w{i} ") for i in range(call.tokens)]
    return call.stream(*words, delta("length"), usage(tokens, call.tokens), DONE)


def in_turn(script, seconds):
    """As one worker that takes `seconds(call)` for each."""
    lock, free_at = threading.Lock(), [0.0]

    def queued(call):
        with lock:
            free_at[0] = end = max(free_at[0], time.time()) + seconds(call)
        call.pause(max(end - time.time(), 0.0))
        script(call)

    return queued


ROUTES = {"/embeddings": embed, "/rerank": rerank, "/transcriptions": transcribe}


def write_tone(path, seconds, rate=16_000):
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(int(seconds * rate)) / 10)).astype("<i2").tobytes())
    return path


@contextmanager
def live_server(delay_s=0.0, final_s=0.0, fault=None):
    """Yields its URL, and each session's frames as (time, bytes). Each frame's word comes `delay_s` after it."""
    sessions = []

    def session(socket):
        def later(seconds, **event):
            timers.append(threading.Timer(seconds, socket.send, [json.dumps(event)]))
            timers[-1].start()

        sessions.append(frames := [])
        timers = []
        socket.send(json.dumps({"type": "session.created", "id": "s"}))
        for event in map(json.loads, socket):
            if event["type"] == "input_audio_buffer.append":
                frames.append((time.time(), base64.b64decode(event["audio"])))
                if fault and any(frames[-1][1]):
                    fault(socket)
                    return
                later(delay_s, type="transcription.delta", delta=" lighthouse")
            elif event.get("final"):
                for timer in timers:
                    timer.join()
                later(final_s, type="transcription.done", text=TRANSCRIPT)

    def models(connection, request):
        if request.path == "/v1/models":
            return connection.respond(200, json.dumps({"data": [{"id": "m"}]}))
        return None if request.path == "/v1/realtime" else connection.respond(404, "")

    with serve(session, "127.0.0.1", 0, process_request=models) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}", sessions
