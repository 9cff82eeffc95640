"""What the user and the project configure: settings, trust, keys, instructions and skills."""
