"""The slash commands of the terminal. registry.py lists them."""
