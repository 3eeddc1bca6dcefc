"""How a request ended."""

from enum import StrEnum


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"  # HTTP 429, or an event inside a 200 that says that the server is overloaded
    HTTP_ERROR = "http_error"
    STREAM_ERROR = "stream_error"  # an error event inside a 200
    ABORTED = "aborted"  # finish_reason "abort"
    CUT = "cut"  # the reply ended before the answer did
    EMPTY = "empty"  # finished without a token
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"
    CONNECT_ERROR = "connect_error"
    CLIENT_LIMIT = "client_limit"  # we ran out of descriptors or ports: no fault of the server
    CLIENT_STALL = "client_stall"  # it timed out because we were stalled: likewise
    CANCELLED = "cancelled"  # the plan had its client hang up: neither a success nor a failure
    UNFINISHED = "unfinished"  # in flight when the run ended
    NOT_SENT = "not_sent"  # the run ended first
