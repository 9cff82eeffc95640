"""Open, run and close a session. Start reading at session.py."""
