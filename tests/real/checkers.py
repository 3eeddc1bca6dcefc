"""The end of a script that puts each file on stdin to its `check`, in an environment with that schema."""

EACH = """
import json, sys
for file in json.load(sys.stdin):
    try:
        check(file)
        print("checked: ok")
    except Exception as error:
        print("checked:", repr(error).replace("\\n", " "))
"""
