"""Run the user's hooks. docs/hooks.md is the manual."""
