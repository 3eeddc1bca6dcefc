"""Replies as servers give them, and what each must be read as. The parser's tests and the sockets' tests share them."""

from typing import NamedTuple

from tests.scripted import DONE, delta, encode, sse, text, usage

ASKED = 100  # no reply below counts this many, so only a finish_reason can complete one


class Shape(NamedTuple):
    body: bytes
    outcome: str = "ok"
    chunks: int | None = 2
    counts: tuple[int | None, int | None] = (9, 2)
    error: str | None = None
    status: int = 200
    cached_tokens: int | None = None
    queue_s: float | None = None
    api: str = "chat"


def failure(body, outcome, error, status=200, api="chat"):
    return Shape(encode(body), outcome, None, (None, None), error, status, api=api)


ROLE, ONE, LAST, USAGE = (
    delta(role="assistant", content=""),
    delta(content="a"),
    delta("length", content="b"),
    usage(9, 2),
)
PLAIN = sse(ROLE, ONE, LAST, USAGE, DONE)
COUNTS = {"usage": USAGE["usage"]}
NONE = (None, None)
WHOLE = COUNTS | {"choices": [{"message": {"role": "assistant", "content": "ab"}, "finish_reason": "stop"}]}
TOOL = [{"index": 0, "function": {"name": "f", "arguments": ""}}]
CACHED = usage(9, 2, prompt_tokens_details={"cached_tokens": 4})
NESTED = {"error": {"message": "no room", "type": "BadRequestError", "code": 400}}
BARE = {"object": "error", "message": "no room", "type": "BadRequestError", "param": None, "code": 400}
TGI_ERROR = {"error": "Model is overloaded", "error_type": "overloaded"}


def tgi_token(piece, **last):
    return {
        "index": 1,
        "token": {"id": 7, "text": piece, "special": False},
        "generated_text": None,
        "details": None,
    } | last


def with_text(raw):
    return sse(b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % raw, LAST, USAGE, DONE)


TGI_DETAILS = {"finish_reason": "eos_token", "generated_tokens": 2, "input_length": 9, "seed": None}

SHAPES = {
    "vllm chat": Shape(PLAIN),
    "vllm completions": Shape(sse(text("a"), text("b", "length"), USAGE, DONE)),
    "vllm extras": Shape(
        sse(b": keep-alive\n\n", ROLE, ONE, LAST, CACHED | {"metrics": {"queue_time_ms": 250}}, DONE),
        cached_tokens=4,
        queue_s=0.25,
    ),
    "vllm continuous usage": Shape(sse(usage(9, 0) | ROLE, usage(9, 1) | ONE, USAGE | LAST, USAGE, DONE)),
    "vllm invisible token": Shape(sse(ROLE, ONE, delta("length", content=""), USAGE, DONE), chunks=1),
    "vllm reasoning under both names": Shape(sse(ROLE, delta(reasoning="a", reasoning_content="a"), LAST, USAGE, DONE)),
    "vllm tool call": Shape(sse(ROLE, delta(tool_calls=TOOL), delta("tool_calls", tool_calls=TOOL), USAGE, DONE)),
    "tgi chat": Shape(
        sse(
            b":\n\n",
            delta(role="assistant", content="a") | {"usage": None},
            delta("stop_sequence", content="b"),
            USAGE,
            DONE,
        )
    ),
    "tgi completions": Shape(sse(text("a", ""), text("b", "eos_token") | COUNTS, DONE)),
    "tgi generate_stream": Shape(
        sse(tgi_token("a"), tgi_token("b", generated_text="ab", details=TGI_DETAILS)), api="generate"
    ),
    "tgi generate": Shape(
        encode({"generated_text": "ab", "details": {"finish_reason": "length", "generated_tokens": 2}}),
        "ok",
        1,
        (None, 2),
        api="generate",
    ),
    "sglang chat": Shape(
        sse(
            ROLE,
            delta(reasoning_content="a"),
            ONE,
            delta("stop", content=None),
            {"choices": [], "sglext": {}},
            USAGE,
            DONE,
        )
    ),
    "sglang completions": Shape(sse(text("a"), text(""), text("b", "length"), usage(9, 3), DONE), counts=(9, 3)),
    "llama.cpp chat": Shape(
        sse(
            delta(role="assistant", content=None), ONE, ONE, delta("length"), USAGE | {"timings": {"cache_n": 0}}, DONE
        ),
        cached_tokens=0,
    ),
    "llama.cpp completions": Shape(sse(text("a"), text("b"), text("", "length") | COUNTS, DONE)),
    "llama.cpp with nothing visible": Shape(sse(delta(content=None), delta("length"), USAGE, DONE), chunks=0),
    "no space": Shape(PLAIN.replace(b"data: ", b"data:")),
    "CRLF": Shape(PLAIN.replace(b"\n", b"\r\n")),
    "CR": Shape(PLAIN.replace(b"\n", b"\r")),
    "no blank lines": Shape(PLAIN.replace(b"\n\n", b"\n")),
    "no last newline": Shape(sse(ONE, LAST, USAGE).rstrip()),
    "byte order mark": Shape(b"\xef\xbb\xbf" + PLAIN),
    "comments and other fields": Shape(PLAIN.replace(b"data:", b": data: {}\nid: 1\nretry: 5\nevent: message\ndata:")),
    "events of several lines": Shape(PLAIN.replace(b'"choices": ', b'"choices":\r\ndata: ')),
    "an event over 64 KB": Shape(with_text(b"x" * 200_000)),
    "line separators in text": Shape(with_text("\u2028\u0085é😀".encode())),
    "half a character": Shape(with_text(b"\xf0\x9f")),
    "half a surrogate pair": Shape(with_text(rb"\ud83d")),
    "an infinite logprob": Shape(PLAIN.replace(b'"index": 0', b'"logprobs": [-Infinity, NaN]')),
    "[DONE] as text": Shape(with_text(b"data: [DONE]")),
    "four tokens a chunk": Shape(sse(delta(content="a b c d"), LAST, usage(9, 8), DONE), counts=(9, 8)),
    "no usage": Shape(sse(ONE, LAST, DONE), counts=NONE),
    "usage of zeros": Shape(sse(ONE, LAST, usage(0, 0), DONE), counts=NONE),
    "usage of nonsense": Shape(sse(ONE, LAST, usage("9", 2**40), DONE), counts=NONE),
    "no [DONE]": Shape(sse(ONE, LAST, USAGE)),
    "whole JSON": Shape(b"\n " + encode(WHOLE), chunks=1),
    "vllm error event": failure(sse(ROLE, ONE, NESTED, DONE), "stream_error", "no room"),
    "llama.cpp error event": failure(sse(NESTED), "stream_error", "no room"),
    "llama.cpp error line": failure(b"error: " + encode(NESTED["error"]) + b"\n\n", "stream_error", "no room"),
    "sglang error event": failure(sse(BARE, DONE), "stream_error", "no room"),
    "tgi error event": failure(
        sse({"error": {"message": "no room", "http_status_code": 422}}, DONE), "stream_error", "no room"
    ),
    "tgi native error event": failure(sse(TGI_ERROR), "rejected", "Model is overloaded"),
    "tgi generate error event": failure(sse(TGI_ERROR), "rejected", "Model is overloaded", api="generate"),
    "tgi generate failure": failure(
        sse(tgi_token("a"), {"error": "no room"}), "stream_error", "no room", api="generate"
    ),
    "tgi generate cut short": failure(sse(tgi_token("a")), "cut", "no finish_reason", api="generate"),
    "named error event": failure(b"event: error\ndata: no room\n\n", "stream_error", "no room"),
    "error after the finish": failure(sse(ONE, LAST, NESTED), "stream_error", "no room"),
    "error as a whole 200": failure(NESTED, "stream_error", "no room"),
    "abort": failure(sse(ONE, delta("abort"), USAGE, DONE), "aborted", "abort"),
    "finish_reason error": failure(sse(ONE, delta("error"), DONE), "stream_error", "error"),
    "[DONE] with no finish": failure(sse(ONE, DONE), "cut", "no finish_reason"),
    "half an event": failure(sse(ONE, LAST)[:-20], "cut", "no finish_reason"),
    "no body": failure(b"", "cut", "no finish_reason"),
    "no token": failure(sse(ROLE, delta("stop"), DONE), "empty", "without a token"),
    "an event that is not JSON": failure(sse(ONE, b"data: oops\n\n", LAST), "malformed", "oops"),
    "a web page": failure(b"<html>Welcome</html>", "malformed", "Welcome"),
    "other JSON": failure({"status": "fine"}, "malformed", "fine"),
    "400 nested": failure(NESTED, "http_error", "HTTP 400: no room", 400),
    "400 bare": failure(BARE, "http_error", "HTTP 400: no room", 400),
    "401 empty": failure(b"", "http_error", "HTTP 401", 401),
    "401 string": failure({"error": "Unauthorized"}, "http_error", "HTTP 401: Unauthorized", 401),
    "422 plain text": failure(b"missing field", "http_error", "HTTP 422: missing field", 422),
    "429": failure(TGI_ERROR, "rejected", "HTTP 429: Model is overloaded", 429),
    "502 HTML": failure(b"<html><h1>Bad Gateway</h1></html>", "http_error", "Bad Gateway", 502),
    "503 with a stream in it": failure(PLAIN, "http_error", "HTTP 503", 503),
}
