"""Stress tests: SIGKILL, a full disk, and eight sessions at once. See docs/reliability.md."""
