"""The real program under SIGKILL, on a full disk, and eight at once. See docs/reliability.md."""
