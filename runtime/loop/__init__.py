"""The loop: decide what must happen next, do it, and decide again. Start reading at decide.py."""
