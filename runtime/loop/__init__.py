"""The loop: decide what must happen next, do it, and decide again on what was logged.

decide      the next effect, from the state alone. Start reading here
driver      performs effects until the session is idle
render      the request's bytes, from the state alone
compaction  when the history makes way for a summary, and what stays
caller      performs a request; `tools/runner.py` performs a call
prompt      the system prompt
"""
